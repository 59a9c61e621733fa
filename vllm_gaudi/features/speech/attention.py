"""Runs a step's attention to the encoder's states: at exact sizes on the CPU, and in tiles on a card."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speech.clips import ROW_FLAGS
from vllm_gaudi.features.speech.layer import CrossLayer, CrossSpec
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.prefill_attention import masked_attention
from vllm_gaudi.step.buckets import Buckets, round_up, up_to
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.part import Part, StepWriter
from vllm_gaudi.step.shapes import Recipe
from vllm_gaudi.step.types import Batch, ExtraLaunch, Run

_MOST_DECODES = 32  # in one call, which gathers their keys and values: 123 MB of each in Whisper large
_PROMPT_TILE = 64  # queries


class CpuCrossAttention(Opaque, Part):
    """It reads each row where it is."""

    def __init__(self, spec: CrossSpec) -> None:
        super().__init__(None)
        self._rule = AttentionRule(spec.scale)
        self._runs: list[Run] = []

    def write(self, step: StepWriter) -> None:
        self._runs[:] = [*step.batch.decodes.runs(), *step.batch.chunks]

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        results = inputs.new_zeros(inputs.shape)
        for run in self._runs:
            tokens = slice(run.first_token, run.first_token + run.length)
            keys, values = (each[run.row, None] for each in stored)
            attended = masked_attention(inputs[None, tokens].transpose(1, 2), keys, values, None, self._rule)
            results[tokens] = attended[0].transpose(0, 1)
        return results


class CardCrossAttention(Opaque, Part):
    """A *tile* is a row and then the indexes of its queries. A call takes many of one query, or one of a prompt.

    Queries and results pass through buffers of fixed size, whose last row takes the padding.
    """

    when_out_of_memory = ("attending to the clips", ROW_FLAGS)

    def __init__(self, layer: CrossLayer, buckets: Buckets, compiler: Compiler) -> None:
        """`layer` is any of them, for warm-up."""
        spec = layer.spec
        super().__init__((spec.heads, spec.head_size))
        self._layer = layer
        self._rule = AttentionRule(spec.scale)
        self._device = compiler.device
        self._fused = compiler.device.kernels.sdpa
        self._spare_token = buckets.spare_token
        self._decode_sizes = up_to(buckets.rows, min(_MOST_DECODES, buckets.rows[-1]))
        self._queries = compiler.buffer((self._spare_token + 1, spec.heads, spec.head_size), spec.dtype)
        self._results = torch.zeros_like(self._queries)
        self._attend = compiler.compile(self._attend_tiles)
        self._on_host: list[np.ndarray] = []
        self._calls: list[Tensor] = []

    def write(self, step: StepWriter) -> None:
        self._on_host[:] = [*self._decode_calls(step.batch.decodes.rows), *self._prompt_calls(step.batch.chunks)]

    def before_model(self, batch: Batch) -> None:
        self._calls[:] = map(self._device.upload, self._on_host)

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        return super().call(self._queries.index_copy_(0, current_step().token_range, inputs), stored, extras)

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        keys, values = stored
        for tiles in self._calls:
            self._attend(inputs, keys, values, tiles)
        return self._results[: current_step().shape.tokens]

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        calls = [self._padding(1, _PROMPT_TILE), *(self._padding(size, 1) for size in self._decode_sizes)]
        return [ExtraLaunch(partial(self._rehearse, tiles), Recipe("cross attention", tiles.shape)) for tiles in calls]

    def _rehearse(self, tiles: np.ndarray) -> None:
        self._attend(self._queries, self._layer.keys, self._layer.values, self._device.upload(tiles))

    def _padding(self, count: int, queries: int) -> np.ndarray:
        tiles = np.full((count, 1 + queries), self._spare_token)
        tiles[:, 0] = 0
        return tiles

    def _decode_calls(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        most = self._decode_sizes[-1]
        for first in range(0, len(rows), most):
            own = rows[first : first + most]
            tiles = self._padding(round_up(self._decode_sizes, len(own)), 1)
            tiles[: len(own), 0] = own
            tiles[: len(own), 1] = first + np.arange(len(own))
            yield tiles

    def _prompt_calls(self, chunks: Sequence[Run]) -> Iterator[np.ndarray]:
        for chunk in chunks:
            for skipped in range(0, chunk.length, _PROMPT_TILE):
                run = chunk.slice(skipped, _PROMPT_TILE)
                tiles = self._padding(1, _PROMPT_TILE)
                tiles[0, 0] = run.row
                tiles[0, 1 : 1 + run.length] = run.first_token + np.arange(run.length)
                yield tiles

    def _attend_tiles(self, queries: Tensor, keys: Tensor, values: Tensor, tiles: Tensor) -> None:
        """This is traced."""
        rows = tiles[:, 0]
        tokens = tiles[:, 1:].flatten()
        by_head = queries.index_select(0, tokens).view(tiles.shape[0], -1, *queries.shape[1:]).transpose(1, 2)
        fused = self._fused and tiles.shape[1] > 2
        attended = masked_attention(
            by_head, keys.index_select(0, rows), values.index_select(0, rows), None, self._rule, fused
        )
        self._results.index_copy_(0, tokens, attended.transpose(1, 2).flatten(0, 1))
