"""Defines the cache on the CPU, where shapes are free and small ops are not: attention works at exact sizes."""

from collections.abc import Sequence

from torch import Tensor

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.paged import AttentionPlan, DraftingPlan, PagedCache
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.rectangles import ImageRectangle, Rectangle, bounded_runs, loose_rectangles, rectangles
from vllm_gaudi.cache.spec import AttentionSpec, split_extras
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.step.buckets import Buckets, Ladder, round_up
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import DecodeShape, MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch, Run, Spans


class CpuAttention(Opaque):
    def __init__(self, attention_type: int, spec: AttentionSpec) -> None:
        super().__init__((spec.heads, spec.head_size))
        self.attention_type = attention_type

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        weights, place = split_extras(extras)
        results = inputs.new_zeros(inputs.shape)
        group = self.attention_type if place.attention_group is None else int(place.attention_group)
        for rectangle in current_step().host_attention[group]:
            rectangle.attend(inputs, stored, results, weights.sinks)
        return results


class CpuCache(PagedCache):
    """It puts no blocks in the step buffer: the rectangles are laid out once, on the host, for all layers."""

    def __init__(
        self,
        layers: Sequence[LayerAttention],
        buckets: Buckets,
        device: Device,
        groups: Sequence[CacheGroup] = (),
        state: RowState | None = None,
    ) -> None:
        super().__init__(layers, buckets, device, groups, state)
        self._rules_and_tables = [
            (self.specs[group.attention_type].rule, self.block_tables[group.cache_group])
            for group in self.attention_groups
        ]
        self._lay_out(None)
        self._connect([CpuAttention(attention_type, spec) for attention_type, spec in enumerate(self.specs)])

    def _plan_attention(self, batch: FlatBatch) -> AttentionPlan:
        samples = self.buckets.for_samples(batch.num_samples)
        shape: Shape
        if batch.chunks:
            shape = MixedShape(round_up(self.buckets.tokens, batch.num_tokens), samples)
        else:
            shape = DecodeShape(round_up(self._decode_tokens(), batch.num_tokens), samples)
        runs = list(bounded_runs(batch.chunks))
        if batch.decode_query_len == 1:
            runs = batch.decodes.runs() + runs
        on_host = [_rectangles(batch, runs, *group) for group in self._rules_and_tables]
        if batch.decode_query_len > 1:
            for laid_out, group in zip(on_host, self._rules_and_tables, strict=True):
                laid_out += loose_rectangles(batch.decodes, batch.decode_query_len, *group)
        return AttentionPlan(shape, [[] for _ in self.attention_groups], on_host)

    def _plan_drafting(self, spans: Spans) -> DraftingPlan:
        on_host = [loose_rectangles(spans, 1, *group) for group in self._rules_and_tables]
        return DraftingPlan((round_up(self.buckets.rows, len(spans.rows)),), [], on_host)

    def _decode_tokens(self) -> Ladder:
        """A lone request with drafts is not padded by a second, whose tokens would cost as much as its own."""
        decode_query_len = self.buckets.limits.decode_query_len
        return (
            tuple(rows * decode_query_len for rows in (1, *self.buckets.rows))
            if decode_query_len > 1
            else self.buckets.rows
        )

    def _decode_sizes(self) -> list[tuple[int, ...]]:
        return [(rows,) for rows in self.buckets.rows]

    def _attention_shapes(self) -> list[list[Shape]]:
        return [
            [MixedShape(tokens) for tokens in self.buckets.tokens],
            [DecodeShape(tokens) for tokens in self._decode_tokens()],
        ]


def _rectangles(batch: FlatBatch, runs: list[Run], rule: AttentionRule, block_table: BlockTable) -> list[Rectangle]:
    if not rule.ahead or batch.last_visible is None:
        return rectangles(runs, rule, block_table)
    causal = rectangles([run for run in runs if not batch.looks_ahead(run)], rule, block_table)
    return causal + [
        ImageRectangle(run, rule, block_table, batch.last_visible) for run in runs if batch.looks_ahead(run)
    ]
