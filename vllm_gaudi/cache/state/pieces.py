"""State layers in a mixed step: a launch for all single tokens, and then one for each part of each chunk."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_gaudi.cache.opaque import Opaque, Stored
from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.compile.region import mark_bucketed
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import STATE_ROWS, STATE_RUN, offset_after
from vllm_gaudi.step.shapes import MixedShape, Piece, PieceKind


class StatePieces(Opaque):
    """Inputs and results pass through buffers of fixed size, as attention's do. Their last row takes the padding."""

    def __init__(self, spec: StateSpec, most_tokens: int, compiler: Compiler) -> None:
        super().__init__((spec.result_size,))
        device = compiler.device.type
        self._spec = spec
        self._spare_token = most_tokens
        self._index_range = compiler.index_range
        self._inputs = torch.zeros(most_tokens + 1, spec.channels + spec.gates, dtype=spec.dtype, device=device)
        self._results = torch.zeros(most_tokens + 1, spec.result_size, dtype=spec.dtype, device=device)
        mark_bucketed((self._inputs,))  # as the first piece would, after which newer torch traces the layers again
        self._singles = compiler.compile(self._advance_singles)
        self._run = compiler.compile(self._advance_run)

    def call(self, inputs: Tensor, stored: Stored, extras: Sequence[Tensor | None]) -> Tensor:
        return super().call(self._inputs.index_copy_(0, current_step().token_range, inputs), stored, extras)

    def run(self, inputs: Tensor, stored: Stored, extras: Sequence[Any]) -> Tensor:
        step = current_step()
        shape = step.shape
        pieces = shape.state_pieces if isinstance(shape, MixedShape) else [Piece(PieceKind.SINGLES, shape.tokens, 0)]
        offset = step.record_offsets[-1]
        for piece in pieces:
            common = (inputs, stored, tuple(extras), step.buffer, offset)
            if piece.kind is PieceKind.SINGLES:
                offset = self._singles(*common, self._index_range(piece.queries, "queries"))
            else:
                offset = self._run(*common, piece.queries)
        return self._results[: shape.tokens]

    # What follows is traced.

    def _advance_singles(
        self, inputs: Tensor, states: Stored, weights: Stored, buffer: Tensor, offset: Tensor, token_range: Tensor
    ) -> Tensor:
        """Its padding may cover the first tokens of chunks, whose own pieces then write over those results."""
        records = token_range + offset
        rows, positions = STATE_ROWS.read(buffer, records)
        output = self._spec.advance_singles(inputs.index_select(0, token_range), rows, positions, states, weights)
        self._results.index_copy_(0, token_range, output)
        return offset_after(records)

    def _advance_run(
        self, inputs: Tensor, states: Stored, weights: Stored, buffer: Tensor, offset: Tensor, size: int
    ) -> Tensor:
        row, position = STATE_ROWS.read(buffer, offset)
        first_token, length = STATE_RUN.read(buffer, offset + 1)
        places = torch.arange(size, device=buffer.device)
        token_indexes = torch.where(places < length, places + first_token, self._spare_token)
        output = self._spec.advance_run(inputs.index_select(0, token_indexes), length, row, position, states, weights)
        self._results.index_copy_(0, token_indexes, output)
        return offset + 2
