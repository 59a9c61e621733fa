"""Cuts a long run of one request into a causal diagonal and slices of the keys before it.

Unlike tiles, these mask few pairs of queries and keys, and gather each key once. Results are merged on the device, by
the softmax's sums. The fused kernel's own causal path is not used, since its sums are too inexact to merge.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.kernels.kernel import FilledCall, Kernel, LayerTensors, Workspace
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import BlockList, KVCache
from vllm_gaudi.ops.sliced_attention import Partial, attend_causally, attend_to_slice, merge, with_sinks
from vllm_gaudi.step.buckets import SMALLEST, cdiv, round_up, up_to
from vllm_gaudi.step.layout import BLOCKS, TOKENS, Column, Section, count_records, offset_after
from vllm_gaudi.step.opaque import Stored
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch, Run

FEWEST_QUERIES = 512  # fewer would leave the kernel waiting for keys
MOST_QUERIES = 8192
QUERY_STEP = 1024
SMALLEST_AREA = 1 << 22  # up to this many query-key pairs, tiles pad less
SMALLEST_SLICE = 1024  # keys
SLICE_FACTORS = (1, 2, 4, 8)

_DIAGONAL_QUERIES = tuple(range(QUERY_STEP, MOST_QUERIES + 1, QUERY_STEP))
_SLICE_QUERIES = (FEWEST_QUERIES, *_DIAGONAL_QUERIES)


class LongRun(NamedTuple):
    """Holds the consecutive tokens that one diagonal or slice attends for."""

    first_token: Column
    length: Column
    start: Column


LONG_RUN = Section(LongRun, lambda buckets: (0, 1, 0))  # only warm-up pads one, and a run is never empty
DIAGONAL = CallType("prefill diagonal", lambda queries, blocks: [(LONG_RUN, 1)])
SLICE = CallType("prefill slice", lambda queries, blocks: [(LONG_RUN, 1), (BLOCKS, blocks)])


def can_serve(visible: VisibleBlocks, device: Device) -> bool:
    rule = visible.rule
    limits = visible.buckets.limits
    is_plain = not (rule.window or rule.chunk or rule.soft_cap or rule.large_scores)  # the op knows none of these
    return device.kernels.sdpa_slices and is_plain and is_long(limits.longest_chunk, limits.max_length)


def is_long(length: int, end: int) -> bool:
    return length >= FEWEST_QUERIES and length * end > SMALLEST_AREA


class LongRuns(Kernel):
    call_types = (DIAGONAL, SLICE)

    def __init__(self, visible: VisibleBlocks) -> None:
        super().__init__(visible)
        smallest = max(SMALLEST, cdiv(SMALLEST_SLICE, visible.block_size))
        self.slice_blocks = tuple(smallest * factor for factor in SLICE_FACTORS)

    def plan(self, batch: FlatBatch) -> tuple[list[FilledCall], FlatBatch]:
        calls: list[FilledCall] = []
        short_runs = []
        not_causal = [chunk for chunk in batch.chunks if self.visible.rule.ahead and batch.looks_ahead(chunk)]
        for chunk in (chunk for chunk in batch.chunks if chunk not in not_causal):
            for done in range(0, chunk.length, MOST_QUERIES):
                run = chunk.slice(done, MOST_QUERIES)
                if is_long(run.length, run.end):
                    calls += self._cut_run(run)
                else:
                    short_runs.append(run)
        return calls, replace(batch, chunks=short_runs + not_causal)

    def _cut_run(self, run: Run) -> Iterator[FilledCall]:
        """The diagonal comes first, since each slice is merged into what is there."""
        record = LongRun([run.first_token], [run.length], [run.start])
        yield FilledCall(KernelCall(DIAGONAL, round_up(_DIAGONAL_QUERIES, run.length), 0), [record])

        queries = round_up(_SLICE_QUERIES, run.length)
        places = np.arange(cdiv(run.start, self.visible.block_size))
        while len(places):
            blocks = self._sizes_for(len(places))[-1]
            own = places[:blocks]
            block_list = BlockList(self.visible.block_table.ids[run.row, own], 0, own * self.visible.block_size)  # type: ignore[arg-type]
            yield FilledCall(KernelCall(SLICE, queries, blocks), [record, block_list])
            places = places[blocks:]

    def _sizes_for(self, blocks: int) -> list[int]:
        """Gives those that `blocks` can fill with less padding than the smallest slice."""
        return [size for size in self.slice_blocks if size < blocks + self.slice_blocks[0]]

    def families(self) -> list[list[KernelCall]]:
        limits = self.buckets.limits
        if not is_long(limits.longest_chunk, limits.max_length):
            return []
        diagonals = [KernelCall(DIAGONAL, size, 0) for size in up_to(_DIAGONAL_QUERIES, limits.longest_chunk)]
        slices = [
            KernelCall(SLICE, queries, blocks)
            for queries in up_to(_SLICE_QUERIES, limits.longest_chunk)
            for blocks in self._sizes_for(limits.blocks_per_request)
        ]
        return [diagonals, slices]

    def most_records(self, decodes: int, chunks: int) -> int:
        limits = self.buckets.limits
        largest = KernelCall(SLICE, MOST_QUERIES, self.slice_blocks[-1])
        calls_per_run = limits.blocks_per_request // largest.blocks + len(self.slice_blocks) + 1
        return limits.max_tokens // FEWEST_QUERIES * calls_per_run * count_records(largest.sections())

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        """The partial results are in float32, so that rounding does not add up over many slices."""
        super().connect(space, compiler)
        size = space.results.shape
        self._partial_outputs = torch.zeros(size, dtype=torch.float32, device=compiler.device.type)
        self._partial_log_sums = torch.zeros(*size[:2], 1, dtype=torch.float32, device=compiler.device.type)
        self._diagonal = compiler.compile(self._attend_diagonal)
        self._slice = compiler.compile(self._attend_slice)

    def run(self, call: KernelCall, layer: LayerTensors, offset: Tensor) -> Tensor:
        query_range = self._index_range(call.queries, "queries")
        common = (layer.queries, layer.stored, layer.extras.sinks, layer.buffer, offset, query_range)
        if call.type is DIAGONAL:
            return self._diagonal(*common, layer.extras.tokens_offset)
        return self._slice(*common, self._index_range(call.blocks, "blocks"))

    # What follows is traced.

    def _attend_diagonal(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        tokens_offset: Tensor | None,
    ) -> Tensor:
        """Each long run has one, so the sinks join here."""
        run = LONG_RUN.read(buffer, offset)
        token_indexes = self._token_indexes(run, query_range)
        key_tokens = torch.minimum(token_indexes, run.first_token + run.length - 1)  # padding repeats the last
        records = key_tokens + (self.space.tokens_offset if tokens_offset is None else tokens_offset)
        slots = TOKENS.read(buffer, records).slot_mapping
        own = [tensor.index_select(0, slots).to(queries.dtype) for tensor in stored]
        query = queries.index_select(0, token_indexes)
        attended = attend_causally(query, own[0], own[-1], self.space.rule.scale, self.space.softmax_mode)
        self._keep(token_indexes, attended if sinks is None else with_sinks(attended, sinks))
        return offset_after(offset)

    def _attend_slice(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        block_range: Tensor,
    ) -> Tensor:
        run = LONG_RUN.read(buffer, offset)
        token_indexes = self._token_indexes(run, query_range)
        block_records = block_range + offset_after(offset)
        attended = attend_to_slice(
            queries.index_select(0, token_indexes),
            KVCache.of(stored, self.space.block_size),
            BLOCKS.read(buffer, block_records),
            run.start,
            self.space.rule.scale,
            self.space.softmax_mode,
        )
        so_far = Partial(
            self._partial_outputs.index_select(0, token_indexes),
            self._partial_log_sums.index_select(0, token_indexes),
        )
        self._keep(token_indexes, merge(so_far, attended))
        return offset_after(block_records)

    def _token_indexes(self, run: LongRun, query_range: Tensor) -> Tensor:
        return torch.where(query_range < run.length, query_range + run.first_token, self.space.spare_token)

    def _keep(self, token_indexes: Tensor, attended: Partial) -> None:
        """Any call may be its run's last, so each also leaves a finished result."""
        self._partial_outputs.index_copy_(0, token_indexes, attended.output)
        self._partial_log_sums.index_copy_(0, token_indexes, attended.log_sum)
        self.space.results.index_copy_(0, token_indexes, attended.output.to(self.space.results.dtype))
