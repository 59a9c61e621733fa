"""Attends for a mixed step's decodes, and for those of a decode step whose list is long.

A long list is read in place if it can be. Any other is gathered, in groups whose blocks one launch has room for. That
is 1/32 of the card's memory, or one request.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.kernels.kernel import CallGraph, FilledCall, Kernel, LayerTensors, PlainLayer, Workspace
from vllm_gaudi.cache.long_lists import LongLists, in_pool_order
from vllm_gaudi.cache.visible_blocks import Positions, VisibleBlocks
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import BlockList
from vllm_gaudi.ops.paged_attention import Decoded, Reading, attend_decodes
from vllm_gaudi.step.buckets import Ladder, cdiv, round_up, up_to
from vllm_gaudi.step.layout import BLOCKS, QUERIES, Queries, count_records, offset_after
from vllm_gaudi.step.shapes import CallType, KernelCall, SizedSections
from vllm_gaudi.step.types import FlatBatch, Spans

FEWEST_KEYS = 4096  # that a group lists. Gathering so many takes a card less time than the launch does.


def _sections(queries: int, blocks: int) -> SizedSections:
    return [(QUERIES, queries), (BLOCKS, blocks)]


DECODE_GROUP = CallType("decode group", _sections)
IN_PLACE = CallType("decodes in place", _sections)


class DecodeGroups(Kernel):
    def __init__(self, visible: VisibleBlocks, long_lists: LongLists | None) -> None:
        super().__init__(visible)
        self.keeps_sums = False  # for a later call to merge into
        self._long_lists = long_lists
        self._decode_query_len = self.buckets.limits.decode_query_len

    @property
    def gathered_sizes(self) -> Ladder:
        sizes = up_to(self.buckets.blocks, self.buckets.limits.max_rows * self.visible.most_blocks_of_decode())
        return tuple(size for size in sizes[:-1] if size * self.visible.block_size >= FEWEST_KEYS) + sizes[-1:]

    def plan(self, batch: FlatBatch) -> tuple[list[FilledCall], FlatBatch]:
        return self.calls(batch.decodes), batch.without_decodes()

    def calls(self, decodes: Spans, skipped: Positions = 0) -> list[FilledCall]:
        """The tokens are the first of the flat batch. Each request may skip some of its first blocks, but not all."""
        if not len(decodes.rows):
            return []
        block_list = self.visible.block_list(*decodes, skipped)
        span = self._long_lists and self._long_lists.span_of(np.asarray(block_list.ids))
        if span:
            records = [self.queries_of(decodes), in_pool_order(block_list)]
            return [FilledCall(self._call(IN_PLACE, span), records)]
        return list(self._groups(decodes, block_list))

    def _groups(self, decodes: Spans, block_list: BlockList) -> Iterator[FilledCall]:
        """No request lists more blocks than a group may."""
        ids, owners, starts = block_list
        list_ends = np.bincount(owners).cumsum()
        first = list_start = 0
        while first < len(decodes.rows):
            stop = int(list_ends.searchsorted(list_start + self.buckets.blocks[-1], side="right"))
            own = slice(list_start, int(list_ends[stop - 1]))
            queries = self.queries_of(Spans(*(column[first:stop] for column in decodes)), first)
            call = self._call(DECODE_GROUP, round_up(self.gathered_sizes, own.stop - own.start))
            yield FilledCall(call, [queries, BlockList(ids[own], owners[own] - first, starts[own])])
            first = stop
            list_start = own.stop

    def queries_of(self, decodes: Spans, first: int = 0) -> Queries:
        owners = np.arange(len(decodes.rows))
        return Queries((first + owners) * self._decode_query_len, owners, decodes.firsts)

    def _call(self, call_type: CallType, blocks: int) -> KernelCall:
        return KernelCall(call_type, self.buckets.rows[-1], blocks)

    def families(self) -> list[list[KernelCall]]:
        gathered = [self._call(DECODE_GROUP, blocks) for blocks in self.gathered_sizes]
        in_place = [self._call(IN_PLACE, span) for span in self._long_lists.spans] if self._long_lists else []
        return [gathered, in_place] if in_place else [gathered]

    def most_records(self, decodes: int, chunks: int) -> int:
        fewest_in_full_group = self.buckets.blocks[-1] // self.visible.most_blocks_of_decode()
        largest = self._call(DECODE_GROUP, self.gathered_sizes[-1])
        gathered = cdiv(decodes, fewest_in_full_group) * count_records(largest.sections())
        if not (decodes and self._long_lists):
            return gathered
        return max(gathered, count_records(self._call(IN_PLACE, self._long_lists.most_spanned).sections()))

    def graphs(self) -> Mapping[CallType, CallGraph]:
        return {DECODE_GROUP: self._attend_gathered, IN_PLACE: self._attend_in_place}

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        super().connect(space, compiler)
        if self.keeps_sums:
            space.make_room_to_merge()

    # What follows is traced.

    def _attend_gathered(self, layer: PlainLayer, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        return self._store(*self.attend(LayerTensors(*layer), offset, query_range, block_range, in_place=False))

    def _attend_in_place(self, layer: PlainLayer, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        return self._store(*self.attend(LayerTensors(*layer), offset, query_range, block_range, in_place=True))

    def _store(self, token_indexes: Tensor, decoded: Decoded, next_offset: Tensor) -> Tensor:
        if self.keeps_sums:
            self.space.keep(token_indexes, decoded.as_partial())
        else:
            self.space.finish(token_indexes, decoded.output)
        return next_offset

    def attend(
        self, layer: LayerTensors, offset: Tensor, query_range: Tensor, block_range: Tensor, in_place: bool
    ) -> tuple[Tensor, Decoded, Tensor]:
        """Gives the tokens' indexes, their results, and the next offset."""
        space = self.space
        width = self._decode_query_len
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        token_indexes, _, positions = QUERIES.read(layer.buffer, query_records)
        if width > 1:  # each record stands for a token and its drafts, whose positions the device has set
            token_indexes = (token_indexes[:, None] + torch.arange(width, device=offset.device)).flatten()
            token_indexes = token_indexes.clamp(max=space.spare_token)
            positions = space.positions_of(layer.buffer, token_indexes)
        weights = layer.weights()
        output, peaks, sums = attend_decodes(
            layer.absorbed_queries(token_indexes),
            positions,
            space.cache_of(layer),
            BLOCKS.read(layer.buffer, block_records),
            space.rule,
            weights.sinks,
            Reading(in_place, space.product_limit),
            width,
        )
        return token_indexes, Decoded(weights.projected(output), peaks, sums), offset_after(block_records)
