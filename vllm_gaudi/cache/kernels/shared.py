"""Reads the blocks that decodes have in common once for all of them, where that saves reading.

Each decode first attends to the rest of its blocks. Calls over the shared ones are then merged into that result.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.cache.kernels.decode import IN_PLACE, DecodeGroups
from vllm_gaudi.cache.kernels.kernel import CallGraph, FilledCall, Kernel, LayerTensors, PlainLayer
from vllm_gaudi.cache.long_lists import GATHER_READS, LongLists
from vllm_gaudi.cache.prefixes import Prefixes, find_prefixes
from vllm_gaudi.cache.visible_blocks import spread
from vllm_gaudi.ops.partial import Partial
from vllm_gaudi.ops.shared_attention import attend_to_shared
from vllm_gaudi.step.buckets import cdiv, make_ladder, round_up
from vllm_gaudi.step.layout import QUERIES, Column, Queries, Section, count_records, offset_after
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch

FEWEST_KEYS = 1024
MOST_KEYS = 8192  # over the queries of a decode, which bounds the scores
FEWEST_ROWS = 32
MOST_CALLS = 32  # in a step. Decodes that would need more read their blocks by themselves.
_QUERIES_PER_READ = 8  # the scores of so many queries take about as many bytes as the block


class SharedBlocks(NamedTuple):
    ids: Column
    firsts: Column  # a query reads a block if its owner is from here to before the stop
    stops: Column


SHARED_BLOCKS = Section(SharedBlocks)
SHARED = CallType("shared prefix", lambda queries, blocks: [(QUERIES, queries), (SHARED_BLOCKS, blocks)])


class SharedPrefixes(Kernel):
    def __init__(self, decodes: DecodeGroups, long_lists: LongLists) -> None:
        super().__init__(decodes.visible)
        decodes.keeps_sums = True
        self._decodes = decodes
        self._long_lists = long_lists
        limits = self.buckets.limits
        self._width = limits.decode_query_len
        most_keys = max(FEWEST_KEYS, MOST_KEYS // (self._width * limits.key_divisor))
        most_blocks = min(cdiv(most_keys, limits.block_size), limits.blocks_per_request)
        self._blocks = make_ladder(cdiv(FEWEST_KEYS, limits.block_size), most_blocks)
        self._queries = tuple(rows * self._width for rows in make_ladder(FEWEST_ROWS, limits.max_rows))

    def plan(self, batch: FlatBatch) -> tuple[list[FilledCall], FlatBatch]:
        decodes = batch.decodes
        listed = int(self.visible.count_blocks(decodes.firsts, decodes.lasts).sum())
        if listed <= self._long_lists.longest_short:
            return [], batch
        whole_blocks = decodes.firsts // self.visible.block_size
        tables = self.visible.block_table.ids[decodes.rows, : whole_blocks.max() + 1]
        prefixes = find_prefixes(tables, whole_blocks)
        if prefixes is None or len(prefixes.ids) > MOST_CALLS * self._blocks[-1]:
            return [], batch
        calls = [*self._decodes.calls(decodes, prefixes.lengths), *self._shared_calls(prefixes)]
        if sum(self._reads(filled.call) for filled in calls) >= GATHER_READS * listed:
            return [], batch
        return calls, batch.without_decodes()

    def _shared_calls(self, prefixes: Prefixes) -> Iterator[FilledCall]:
        for start in range(0, len(prefixes.ids), self._blocks[-1]):
            own = slice(start, start + self._blocks[-1])
            blocks = SharedBlocks(prefixes.ids[own], prefixes.firsts[own], prefixes.stops[own])
            readers = np.arange(blocks.firsts[0], blocks.stops.max())
            places, token_indexes = spread(np.full(len(readers), self._width), prefixes.order[readers] * self._width)
            call = KernelCall(SHARED, round_up(self._queries, len(places)), round_up(self._blocks, len(blocks.ids)))
            yield FilledCall(call, [Queries(token_indexes, readers[places], 0), blocks])

    def _reads(self, call: KernelCall) -> float:
        """Gives a call's cost, in reads of a block."""
        if call.type is SHARED:
            return call.blocks * (GATHER_READS + call.queries / _QUERIES_PER_READ)
        return call.blocks if call.type is IN_PLACE else call.blocks * GATHER_READS

    def families(self) -> list[list[KernelCall]]:
        if not self._long_lists.do_occur:
            return []
        return [[KernelCall(SHARED, queries, blocks) for queries in self._queries for blocks in self._blocks]]

    def most_records(self, decodes: int, chunks: int) -> int:
        largest = KernelCall(SHARED, self._queries[-1], self._blocks[-1])
        return MOST_CALLS * count_records(largest.sections()) if decodes > 1 else 0

    def graphs(self) -> Mapping[CallType, CallGraph]:
        return {SHARED: self._attend_shared}

    # What follows is traced.

    def _attend_shared(self, plain: PlainLayer, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        layer = LayerTensors(*plain)
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        token_indexes, owners, _ = QUERIES.read(layer.buffer, query_records)
        ids, firsts, stops = SHARED_BLOCKS.read(layer.buffer, block_records)
        readers = (firsts <= owners[:, None]) & (owners[:, None] < stops)
        query = layer.absorbed_queries(token_indexes)
        output, log_sum = attend_to_shared(query, readers, self.space.cache_of(layer), ids, self.space.rule)
        self.space.merge(token_indexes, Partial(layer.weights().projected(output), log_sum))
        return offset_after(block_records)
