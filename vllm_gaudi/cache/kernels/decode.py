"""Attends for a mixed step's decodes, in groups whose blocks one launch has room to gather.

That is 1/32 of the card's memory, or one request. A decode step that lists more, as many requests on one long prefix
do, also runs as several groups.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.kernels.kernel import FilledCall, OneGraphKernel, Workspace
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import KVCache, paged_attention
from vllm_gaudi.ops.paged_attention import paged_attention_of_runs
from vllm_gaudi.step.buckets import cdiv, round_up, up_to
from vllm_gaudi.step.layout import BLOCKS, QUERIES, Queries, count_records, offset_after
from vllm_gaudi.step.opaque import Stored
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch, Spans

DECODE_GROUP = CallType("decode group", lambda queries, blocks: [(QUERIES, queries), (BLOCKS, blocks)])


class DecodeGroups(OneGraphKernel):
    call_types = (DECODE_GROUP,)

    def plan(self, batch: FlatBatch) -> tuple[list[FilledCall], FlatBatch]:
        none_left = Spans(*(column[:0] for column in batch.decodes))
        return list(self._groups(batch.decodes)), replace(batch, decodes=none_left)

    def _groups(self, decodes: Spans) -> Iterator[FilledCall]:
        """The tokens are the first of the flat batch. No request lists more blocks than a group may."""
        block_counts = self.visible.count_blocks(decodes.firsts, decodes.lasts)
        list_ends = block_counts.cumsum()
        first = 0
        while first < len(decodes.rows):
            list_start = list_ends[first] - block_counts[first]
            stop = int(list_ends.searchsorted(list_start + self.buckets.blocks[-1], side="right"))
            yield self._group(first, Spans(*(column[first:stop] for column in decodes)))
            first = stop

    def _group(self, first: int, decodes: Spans) -> FilledCall:
        owners = np.arange(len(decodes.rows))
        token_indexes = (first + owners) * self.buckets.limits.decode_query_len
        block_list = self.visible.block_list(*decodes)
        call = self._call(round_up(self.buckets.blocks, len(block_list.ids)))
        return FilledCall(call, [Queries(token_indexes, owners, decodes.firsts), block_list])

    def _call(self, blocks: int) -> KernelCall:
        return KernelCall(DECODE_GROUP, self.buckets.rows[-1], blocks)

    def families(self) -> list[list[KernelCall]]:
        longest_list = self.buckets.limits.max_rows * self.visible.most_blocks_of_decode()
        return [[self._call(blocks) for blocks in up_to(self.buckets.blocks, longest_list)]]

    def most_records(self, decodes: int, chunks: int) -> int:
        fewest_in_full_group = self.buckets.blocks[-1] // self.visible.most_blocks_of_decode()
        return cdiv(decodes, fewest_in_full_group) * count_records(self.families()[0][-1].sections())

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        super().connect(space, compiler)
        self._decode_query_len = self.buckets.limits.decode_query_len
        self._attend = compiler.compile(self._attend_runs if self._decode_query_len > 1 else self._attend_group)

    # What follows is traced.

    def _attend_group(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        block_range: Tensor,
    ) -> Tensor:
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        token_indexes, _, positions = QUERIES.read(buffer, query_records)
        query = queries.index_select(0, token_indexes)
        cache = KVCache.of(stored, self.space.block_size)
        blocks = BLOCKS.read(buffer, block_records)
        output = paged_attention(query, positions, cache, blocks, self.space.rule, sinks=sinks)
        self.space.results.index_copy_(0, token_indexes.long(), output)
        return offset_after(block_records)

    def _attend_runs(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        block_range: Tensor,
    ) -> Tensor:
        """Under speculation each record stands for a token and its drafts, whose positions the device has set."""
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        first_tokens = QUERIES.read(buffer, query_records).token_indexes[:, None]
        token_indexes = (first_tokens + torch.arange(self._decode_query_len, device=buffer.device)).flatten()
        token_indexes = token_indexes.clamp(max=self.space.spare_token)
        output = paged_attention_of_runs(
            queries.index_select(0, token_indexes),
            self.space.positions_of(buffer, token_indexes).reshape(-1, self._decode_query_len),
            KVCache.of(stored, self.space.block_size),
            BLOCKS.read(buffer, block_records),
            self.space.rule,
            sinks,
        )
        self.space.results.index_copy_(0, token_indexes.long(), output)
        return offset_after(block_records)
