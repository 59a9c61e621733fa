"""Defines the cache on a card, where every size is a recipe: attention reads padded lists of blocks."""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_gaudi.cache.kernels.kernel import FilledCall, Kernel, product_limit
from vllm_gaudi.cache.kernels.listed import kernels_of
from vllm_gaudi.cache.kernels.shared import SharedPrefixes
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.long_lists import LongLists, in_pool_order
from vllm_gaudi.cache.mixed import MixedAttention
from vllm_gaudi.cache.page_mover import PageMover
from vllm_gaudi.cache.paged import AttentionGroup, AttentionPlan, DraftingPlan, PagedCache
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import BlockList
from vllm_gaudi.step.buckets import SMALLEST, Buckets, Limits, round_up, with_least_sizes
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import DecodeShape, KernelCall, MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch, Spans


def _plan_calls(kernels: Sequence[Kernel], batch: FlatBatch) -> list[FilledCall]:
    calls: list[FilledCall] = []
    for kernel in kernels:
        own_calls, batch = kernel.plan(batch)
        calls += own_calls
    assert not (len(batch.decodes.rows) or batch.chunks), "no kernel has taken some of the step's tokens"
    return calls


def _most_records(kernels: Sequence[Kernel], limits: Limits) -> int:
    """A request either decodes or has a chunk, so this tries each split between the two."""
    most_chunks = min(limits.max_rows, limits.max_tokens)
    return max(
        sum(kernel.most_records(limits.max_rows - chunks, chunks) for kernel in kernels)
        for chunks in range(most_chunks + 1)
    )


class CardCache(PagedCache):
    def __init__(
        self,
        layers: Sequence[LayerAttention],
        buckets: Buckets,
        compiler: Compiler,
        groups: Sequence[CacheGroup] = (),
        state: RowState | None = None,
    ) -> None:
        super().__init__(layers, buckets, compiler.device, groups, state)
        self._visible_by_group = [
            VisibleBlocks(self.specs[group.attention_type].rule, self.block_tables[group.cache_group], buckets)
            for group in self.attention_groups
        ]
        self._long_groups = self._groups_with_long_lists()
        self._long_lists = self._make_long_lists()
        self._mover: PageMover | None = None
        if self._long_groups and self._long_lists.can_occur and self._long_lists.reads_in_place:
            packed = self.block_tables[self._long_groups[0].cache_group]
            self._mover = PageMover(self.block_tables, packed, self._long_lists, compiler)
        self._kernels_by_group = [
            kernels_of(visible, self._long_lists if group in self._long_groups else None, self.device)
            for group, visible in zip(self.attention_groups, self._visible_by_group, strict=True)
        ]
        # The attention groups of one type differ only in their blocks' ids, so the first gives the sizes for all.
        types = [group.attention_type for group in self.attention_groups]
        self._first_groups = [types.index(attention_type) for attention_type in range(len(self.specs))]
        self._visible_by_type = [self._visible_by_group[group] for group in self._first_groups]
        self._kernels_by_type = [self._kernels_by_group[group] for group in self._first_groups]

        most_records = [_most_records(kernels, buckets.limits) for kernels in self._kernels_by_type]
        self._lay_out([max(records, buckets.blocks[-1]) for records in most_records])
        self._connect(
            [
                MixedAttention(attention_type, self.specs[attention_type], kernels, self.layout, compiler)
                for attention_type, kernels in enumerate(self._kernels_by_type)
            ]
        )
        for layer in layers:
            layer.product_limit = product_limit(layer.spec, self.device)
            layer.opaque_absorbs = True

    def _groups_with_long_lists(self) -> list[AttentionGroup]:
        """Gives those whose long lists are not just gathered.

        Each sees all blocks of the same table, and is the only one of its type, so its calls can have any sizes.
        """
        kernels = self.device.kernels
        if not (kernels.in_place_decode or (kernels.shared_prefix and self.buckets.limits.shares_blocks)):
            return []
        types = [group.attention_type for group in self.attention_groups]
        groups = [
            group
            for group, visible in zip(self.attention_groups, self._visible_by_group, strict=True)
            if types.count(group.attention_type) == 1 and not (visible.rule.window or visible.rule.chunk)
        ]
        return [group for group in groups if group.cache_group == groups[0].cache_group]

    def _make_long_lists(self) -> LongLists:
        specs = [layer.spec for layer in self.layers if self._attention_group_of[layer] in self._long_groups]
        if not specs:
            return LongLists(self.buckets, launch_blocks=0, most_spanned=0, reads_in_place=False)
        opaque_layers = len(self.layers) + (len(self.state.layers) if self.state else 0)
        widens = any(
            spec.rule.large_scores
            or (not product_limit(spec, self.device) if spec.fp8 else spec.dtype == torch.float16)
            for spec in specs
        )
        return LongLists.of(specs, opaque_layers, self.buckets, self.device.kernels.in_place_decode, widens)

    @property
    def parts(self) -> Sequence[Part]:
        return [*self.block_tables, self._mover] if self._mover else self.block_tables

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        if self._long_groups:
            self._long_lists.fit(pages * self.groups[self._long_groups[0].cache_group].blocks_per_page)
        if self._mover:
            self._mover.use(self.pool, pages)

    def _plan_attention(self, batch: FlatBatch) -> AttentionPlan:
        return self._plan_decode(batch) or self._plan_mixed(batch)

    def _plan_decode(self, batch: FlatBatch) -> AttentionPlan | None:
        """Gives None if the step has a chunk, or a list that is better read apart from the layer's own graph."""
        if batch.chunks:
            return None
        buckets = self.buckets
        block_lists = [visible.block_list(*batch.decodes) for visible in self._visible_by_group]
        longest = max(len(block_list.ids) for block_list in block_lists)
        rows = round_up(buckets.rows, len(batch.decodes.rows))
        tokens = rows * batch.decode_query_len
        samples = buckets.for_samples(batch.num_samples)
        if longest <= self._longest_gathered and not self._shares_prefixes(batch, longest):
            shape = DecodeShape(tokens, samples, self._list_lengths(rows, round_up(buckets.blocks, longest)))
            return AttentionPlan(shape, [[block_list] for block_list in block_lists], [])
        block_list = block_lists[0]  # all are alike, if the layer can read them in place
        if self._layer_reads_in_place(longest) and self._long_lists.span_of(np.asarray(block_list.ids)):
            return AttentionPlan(self._in_place(tokens, samples), [[in_pool_order(block_list)]] * len(block_lists), [])
        return None

    @property
    def _longest_gathered(self) -> int:
        return self._long_lists.longest_short if self._long_lists.spans else self.buckets.blocks[-1]

    def _shares_prefixes(self, batch: FlatBatch, longest: int) -> bool:
        if longest <= self._long_lists.longest_short:
            return False
        kernels = (kernel for of_group in self._kernels_by_group for kernel in of_group)
        return any(isinstance(kernel, SharedPrefixes) and kernel.plan(batch)[0] for kernel in kernels)

    def _layer_reads_in_place(self, blocks: int) -> bool:
        lists = self._long_lists
        return self._long_groups == self.attention_groups and bool(lists.spans) and blocks >= lists.fewest_for_the_layer

    def _in_place(self, tokens: int, samples: int) -> DecodeShape:
        return DecodeShape(tokens, samples, (self._long_lists.spans[-1],) * len(self.specs), in_place=True)

    def _list_lengths(self, rows: int, longest: int) -> tuple[int, ...]:
        """A window's list follows from the row bucket, so it adds no axis."""
        return tuple(
            min(longest, max(SMALLEST, rows * visible.most_blocks_of_decode())) for visible in self._visible_by_type
        )

    def _plan_mixed(self, batch: FlatBatch) -> AttentionPlan:
        by_group = [_plan_calls(kernels, batch) for kernels in self._kernels_by_group]
        shape = MixedShape(
            tokens=round_up(self.buckets.tokens, batch.num_tokens),
            samples=self.buckets.for_samples(batch.num_samples),
            attention_calls=tuple(tuple(filled.call for filled in by_group[group]) for group in self._first_groups),
        )
        records = [[section for filled in calls for section in filled.records] for calls in by_group]
        return AttentionPlan(shape, records, [])

    def _plan_drafting(self, spans: Spans) -> DraftingPlan:
        """A list that one launch cannot gather is cut short. The last rows then draft blindly, which harms nothing."""
        buckets = self.buckets
        whole_lists = (visible.block_list(*spans) for visible in self._visible_by_type)
        block_lists = [BlockList(*(column[: buckets.blocks[-1]] for column in each)) for each in whole_lists]
        rows = round_up(buckets.rows, len(spans.rows))
        longest = round_up(buckets.blocks, max(len(block_list.ids) for block_list in block_lists))
        return DraftingPlan((rows, *self._list_lengths(rows, longest)), block_lists, [])

    def _attention_shapes(self) -> list[list[Shape]]:
        no_calls = ((),) * len(self.specs)
        families: list[list[Shape]] = [[MixedShape(tokens, 0, no_calls) for tokens in self.buckets.tokens]]
        for attention_type, kernels in enumerate(self._kernels_by_type):
            for kernel in kernels:
                families += [
                    [self._only(attention_type, call) for call in calls] for calls in kernel.families() if calls
                ]
        limits = self.buckets.limits
        gathering: list[Shape] = [
            DecodeShape(rows * limits.decode_query_len, 0, tuple(lists))
            for rows, *lists in self._decode_sizes()
            if max(lists) <= self._longest_gathered
        ]
        in_place: list[Shape] = [
            self._in_place(rows * limits.decode_query_len, 0)
            for rows in self.buckets.rows
            if self._layer_reads_in_place(rows * limits.blocks_per_request)
        ]
        return [*families, gathering, in_place] if in_place else [*families, gathering]

    def _only(self, attention_type: int, call: KernelCall) -> MixedShape:
        calls = tuple((call,) if other == attention_type else () for other in range(len(self.specs)))
        return MixedShape(self.buckets.tokens[0], 0, calls)

    def _decode_sizes(self) -> list[tuple[int, ...]]:
        most_per_row = max(visible.most_blocks_of_decode() for visible in self._visible_by_type)
        return [
            (rows, *self._list_lengths(rows, blocks))
            for fewest_rows, rows in with_least_sizes(self.buckets.rows)
            for fewest_blocks, blocks in with_least_sizes(self.buckets.blocks)
            if fewest_rows <= blocks and fewest_blocks <= rows * most_per_row
        ]
