"""Runs state layers in a mixed step, with a launch for all decodes, and then one for each part of each chunk."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import STATE_ROWS, Column, Section, offset_after
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import CallType, KernelCall, MixedShape


class StateRun(NamedTuple):
    """Holds the tokens by which one row's state is advanced."""

    first_token: Column
    length: Column


STATE_RUN = Section(StateRun, lambda buckets: (0, 1, 0))
STATE_OF_DECODES = CallType("state of decodes", lambda rows, _: [(STATE_ROWS, rows)])
STATE_OF_RUN = CallType("state of a run", lambda tokens, _: [(STATE_ROWS, 1), (STATE_RUN, 1)])


class MixedState(Opaque):
    """Inputs and results pass through buffers of fixed size, as attention's do. Their last row takes the padding."""

    def __init__(self, spec: StateSpec, most_tokens: int, compiler: Compiler) -> None:
        super().__init__((spec.result_size,))
        self._spec = spec
        self._spare_token = most_tokens
        self._index_range = compiler.index_range
        self._inputs = compiler.buffer((most_tokens + 1, spec.channels + spec.gates), spec.dtype)
        self._results = self._inputs.new_zeros(most_tokens + 1, spec.result_size)
        self._decodes = compiler.compile(self._advance_decodes)
        self._run = compiler.compile(self._advance_run)

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        return super().call(self._inputs.index_copy_(0, current_step().token_range, inputs), stored, extras)

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        step = current_step()
        shape = step.shape
        calls = shape.state_calls if isinstance(shape, MixedShape) else [KernelCall(STATE_OF_DECODES, shape.tokens, 0)]
        weights = tuple(weight for weight in extras if weight is not None)
        offset = step.record_offsets[-1]
        for call in calls:
            common = (inputs, stored, weights, step.buffer, offset)
            if call.type is STATE_OF_DECODES:
                offset = self._decodes(*common, self._index_range(call.queries, "queries"))
            else:
                offset = self._run(*common, call.queries)
        return self._results[: shape.tokens]

    # What follows is traced.

    def _advance_decodes(
        self, inputs: Tensor, states: Stored, weights: Stored, buffer: Tensor, offset: Tensor, token_range: Tensor
    ) -> Tensor:
        """Its padding may cover the first tokens of chunks, whose own calls then write over those results."""
        records = token_range + offset
        rows, positions = STATE_ROWS.read(buffer, records)
        output = self._spec.advance_decodes(inputs.index_select(0, token_range), rows, positions, states, weights)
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
