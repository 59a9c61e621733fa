"""Cuts a long run of one request into a causal diagonal and slices of the keys before it.

Unlike tiles, these mask few pairs of queries and keys, and gather each key once. Results are merged on the device, by
the softmax's sums. The fused kernel's own causal path is not used, since its sums are too inexact to merge.

A latent is expanded for each call. The step's decodes ride along with a short diagonal if they list few blocks, which
saves their own launch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.kernels.decode import DECODE_GROUP, DecodeGroups
from vllm_gaudi.cache.kernels.kernel import CallGraph, FilledCall, Kernel, LayerTensors, PlainLayer, Workspace
from vllm_gaudi.cache.kernels.tiles import TILE_AREA
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import BlockList
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.ops.partial import Partial, joined, with_sinks
from vllm_gaudi.ops.sliced_attention import attend_causally, attend_to_slice
from vllm_gaudi.step.buckets import SMALLEST, cdiv, round_up, up_to
from vllm_gaudi.step.layout import BLOCKS, TOKENS, Column, Section, count_records, offset_after
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch, Run

FEWEST_QUERIES = 512  # fewer would leave the kernel waiting for keys
MOST_QUERIES = 8192
SMALLEST_AREA = 1 << 22  # up to this many query-key pairs, two tiles pad less
SHORTEST_RUN = 129  # from here on, padding to the fewest queries costs less than gathering for each tile
SMALLEST_SLICE = 1024  # keys
SLICE_FACTORS = (1, 2, 4, 8)
RIDING_KEYS = 8192  # that the decodes beside a diagonal may list
LONGEST_RIDE = 2048  # a step with more queries takes the card so long that a launch does not matter

_QUERIES = (FEWEST_QUERIES, 1024, 1536, *range(2048, MOST_QUERIES + 1, 1024))


class LongRun(NamedTuple):
    """Holds the consecutive tokens that one diagonal or slice attends for."""

    first_token: Column
    length: Column
    start: Column


LONG_RUN = Section(LongRun, lambda buckets: (0, 1, 0))  # only warm-up pads one, and a run is never empty
DIAGONAL = CallType("prefill diagonal", lambda queries, blocks: [(LONG_RUN, 1)])
SLICE = CallType("prefill slice", lambda queries, blocks: [(LONG_RUN, 1), (BLOCKS, blocks)])
DIAGONAL_AND_DECODES = CallType(
    "prefill diagonal with decodes",
    lambda queries, blocks: [(LONG_RUN, 1), *DECODE_GROUP.sections(blocks, blocks)],  # each decode lists a block
)


def can_serve(visible: VisibleBlocks, device: Device) -> bool:
    rule = visible.rule
    limits = visible.buckets.limits
    is_plain = not (rule.window or rule.chunk or rule.soft_cap or rule.large_scores)  # the op knows none of these
    return device.kernels.sdpa_slices and is_plain and is_long(limits.longest_chunk, limits.max_length)


def is_long(length: int, end: int) -> bool:
    if length > 2 * FEWEST_QUERIES:  # it would take three tiles
        return True
    return length >= SHORTEST_RUN and length * end > (SMALLEST_AREA if length >= FEWEST_QUERIES else TILE_AREA)


class LongRuns(Kernel):
    def __init__(self, decodes: DecodeGroups) -> None:
        super().__init__(decodes.visible)
        self._decodes = decodes
        block_size = self.visible.block_size
        smallest = max(SMALLEST, cdiv(SMALLEST_SLICE, block_size))
        largest = max(1, SLICE_FACTORS[-1] // self.buckets.limits.key_divisor)
        self.slice_blocks = tuple(smallest * factor for factor in SLICE_FACTORS if factor <= largest)
        self._riding_blocks = max(SMALLEST, min(cdiv(RIDING_KEYS, block_size), self.buckets.blocks[-1]))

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
        batch = replace(batch, chunks=short_runs + not_causal)
        decodes = batch.decodes
        listed = self.visible.count_blocks(decodes.firsts, decodes.lasts).sum()
        if not (calls and 0 < listed <= self._riding_blocks and calls[0].call.queries <= LONGEST_RIDE):
            return calls, batch
        records = [*calls[0].records, self._decodes.queries_of(decodes), self.visible.block_list(*decodes)]
        calls[0] = FilledCall(self._with_decodes(calls[0].call.queries), records)
        return calls, batch.without_decodes()

    def _with_decodes(self, queries: int) -> KernelCall:
        return KernelCall(DIAGONAL_AND_DECODES, queries, self._riding_blocks)

    def _cut_run(self, run: Run) -> Iterator[FilledCall]:
        """The diagonal comes first, since each slice is merged into what is there."""
        record = LongRun([run.first_token], [run.length], [run.start])
        queries = round_up(_QUERIES, run.length)
        yield FilledCall(KernelCall(DIAGONAL, queries, 0), [record])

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
        lengths = [min(size, limits.longest_chunk) for size in up_to(_QUERIES, limits.longest_chunk)]
        sizes = [round_up(_QUERIES, length) for length in lengths if is_long(length, limits.max_length)]
        diagonals = [KernelCall(DIAGONAL, size, 0) for size in sizes]
        slices = [
            KernelCall(SLICE, size, blocks) for size in sizes for blocks in self._sizes_for(limits.blocks_per_request)
        ]
        if limits.max_rows == 1:
            return [diagonals, slices]
        return [diagonals, slices, [self._with_decodes(size) for size in sizes if size <= LONGEST_RIDE]]

    def most_records(self, decodes: int, chunks: int) -> int:
        """A run that is padded to the fewest queries has fewer records than the tiles that it replaces."""
        limits = self.buckets.limits
        largest = KernelCall(SLICE, MOST_QUERIES, self.slice_blocks[-1])
        calls_per_run = limits.blocks_per_request // largest.blocks + len(self.slice_blocks) + 1
        of_runs = limits.max_tokens // FEWEST_QUERIES * calls_per_run * count_records(largest.sections())
        return of_runs + count_records(self._with_decodes(LONGEST_RIDE).sections())

    def graphs(self) -> Mapping[CallType, CallGraph]:
        return {DIAGONAL: self._attend_diagonal, SLICE: self._attend_slice, DIAGONAL_AND_DECODES: self._attend_both}

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        super().connect(space, compiler)
        space.make_room_to_merge()
        self._expands = compiler.device.kernels.expanded_latent

    # What follows is traced.

    def _attend_diagonal(self, layer: PlainLayer, offset: Tensor, query_range: Tensor, block_range: None) -> Tensor:
        self.space.keep(*self._diagonal(LayerTensors(*layer), offset, query_range))
        return offset_after(offset)

    def _attend_both(self, plain: PlainLayer, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        """A buffer stays in place only if it is written once."""
        layer = LayerTensors(*plain)
        of_run, attended = self._diagonal(layer, offset, query_range)
        of_decodes, decoded, next_offset = self._decodes.attend(
            layer, offset_after(offset), block_range, block_range, in_place=False
        )
        both = [Partial(attended.output.to(decoded.output.dtype), attended.log_sum), decoded.as_partial()]
        self.space.keep(torch.cat((of_run, of_decodes.long())), joined(both))
        return next_offset

    def _diagonal(self, layer: LayerTensors, offset: Tensor, query_range: Tensor) -> tuple[Tensor, Partial]:
        """Each long run has one, so the sinks join here."""
        space = self.space
        run = LONG_RUN.read(layer.buffer, offset)
        token_indexes = self._token_indexes(run, query_range)
        key_tokens = torch.minimum(token_indexes, run.first_token + run.length - 1)  # padding repeats the last
        records = key_tokens + (space.tokens_offset if layer.tokens_offset is None else layer.tokens_offset)
        slots = TOKENS.read(layer.buffer, records).slot_mapping
        own = [tensor.index_select(0, slots).to(layer.queries.dtype) for tensor in layer.stored]
        expansion = self._expansion(layer)
        keys, values = (own[0], own[-1]) if expansion is None else expansion.expand(own[0])
        query = self._queries(layer, token_indexes)
        attended = self._as_result(layer, attend_causally(query, keys, values, space.rule.scale, space.softmax_mode))
        sinks = layer.weights().sinks
        return token_indexes, attended if sinks is None else with_sinks(attended, sinks)

    def _attend_slice(self, plain: PlainLayer, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        layer = LayerTensors(*plain)
        run = LONG_RUN.read(layer.buffer, offset)
        token_indexes = self._token_indexes(run, query_range)
        block_records = block_range + offset_after(offset)
        attended = attend_to_slice(
            self._queries(layer, token_indexes),
            self.space.cache_of(layer),
            BLOCKS.read(layer.buffer, block_records),
            run.start,
            self.space.rule.scale,
            self.space.softmax_mode,
            self._expansion(layer),
        )
        self.space.merge(token_indexes, self._as_result(layer, attended))
        return offset_after(block_records)

    def _token_indexes(self, run: LongRun, query_range: Tensor) -> Tensor:
        return torch.where(query_range < run.length, query_range + run.first_token, self.space.spare_token)

    def _expansion(self, layer: LayerTensors) -> Expansion | None:
        return layer.weights().expansion() if self._expands else None

    def _queries(self, layer: LayerTensors, token_indexes: Tensor) -> Tensor:
        return layer.queries.index_select(0, token_indexes) if self._expands else layer.absorbed_queries(token_indexes)

    def _as_result(self, layer: LayerTensors, attended: Partial) -> Partial:
        return attended if self._expands else Partial(layer.weights().projected(attended.output), attended.log_sum)
