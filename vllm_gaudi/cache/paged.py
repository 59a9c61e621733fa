"""Defines the paged KV cache as the runner sees it. A card and the CPU each have their own way to attend over it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vllm_gaudi.cache.base import Cache, CachePlan
from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.pool import CacheGroup, allocate_pool
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.context import HostAttention
from vllm_gaudi.step.layout import Filled, GroupSize, Layout, Tokens
from vllm_gaudi.step.opaque import Opaque
from vllm_gaudi.step.shapes import MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch, Spans


class AttentionPlan(NamedTuple):
    shape: Shape  # the smallest that holds the step
    records: Sequence[Sequence[Filled]]  # for each attention group that the step buffer holds: its sections, in order
    on_host: HostAttention  # for each attention group


class DraftingPlan(NamedTuple):
    sizes: tuple[int, ...]  # see `DecodeShape.drafting`
    records: Sequence[Filled]
    on_host: HostAttention


class AttentionGroup(NamedTuple):
    """It is the layers of one attention type within one cache group. They read the same blocks."""

    attention_type: int
    cache_group: int


class PagedCache(Cache):
    """Owns the block tables, every layer's keys and values, and the state of any state layers."""

    def __init__(
        self,
        layers: Sequence[LayerAttention],
        buckets: Buckets,
        device: Device,
        groups: Sequence[CacheGroup] = (),
        state: RowState | None = None,
    ) -> None:
        """Without `groups`, all layers have one block table."""
        self.layers = layers
        self.buckets = buckets
        self.device = device
        self.state = state
        self.groups = groups or [CacheGroup([layer for layer in layers if layer.writes])]
        self.grouped = len(self.groups) > 1
        assert not (buckets.limits.drafts and self.grouped), "drafts need one block table"
        self.block_tables = [BlockTable(buckets.limits, group.blocks_per_page) for group in self.groups]
        self.specs = list(dict.fromkeys(layer.spec for layer in layers))  # by attention type
        group_of = {layer: index for index, group in enumerate(self.groups) for layer in group.layers}
        self._attention_group_of = {
            layer: AttentionGroup(self.specs.index(layer.spec), group_of[layer.source or layer]) for layer in layers
        }
        self.attention_groups = sorted(set(self._attention_group_of.values()))

    def _lay_out(self, most_records: Sequence[int] | None) -> None:
        """`most_records` is for each attention type. It is None if attention reads only slots from the step buffer."""
        listed = self.attention_groups if most_records or self.grouped else []
        types = [group.attention_type for group in listed]
        sizes = [GroupSize(each, most_records[each] if most_records else 0) for each in types]
        self.layout = Layout(self.buckets, sizes, self.grouped, self.state.most_records() if self.state else 0)
        if self.state:
            self.state.connect(self.layout)

    def _connect(self, by_type: Sequence[Opaque]) -> None:
        for layer, attention_group in self._attention_group_of.items():
            layer.attention_type = attention_group.attention_type
            layer.opaque = by_type[attention_group.attention_type]
            layer.layout = self.layout
            if self.grouped:
                layer.attention_group = self.device.upload(np.array([self.attention_groups.index(attention_group)]))

    def allocate(self, pages: int) -> None:
        self.pages = pages
        self.pool = allocate_pool(self.groups, pages, self.buckets.limits.block_size, self.device.type)
        for layer in self.layers:
            if layer.source:
                layer.cache = layer.source.cache

    def slot_mapping(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        return self.block_tables[0].slot_mapping(rows, positions)

    def plan(self, batch: FlatBatch) -> CachePlan:
        shape, by_group, on_host = self._plan_attention(batch)
        if self.grouped:
            rows = batch.rows()
            positions = batch.positions()
            own_tokens = [Tokens(rows, positions, table.slot_mapping(rows, positions)) for table in self.block_tables]
            by_group = [
                [own_tokens[attention_group.cache_group], *records]
                for attention_group, records in zip(self.attention_groups, by_group, strict=True)
            ]
        records = [section for sections in by_group for section in sections]
        if self.state:
            calls, state_records = self.state.cut(batch)
            records += state_records
            shape = replace(shape, state_calls=calls) if isinstance(shape, MixedShape) else shape
        if batch.drafting is None:
            return CachePlan(shape, records, on_host)
        drafting = self._plan_drafting(batch.drafting)
        return CachePlan(
            replace(shape, drafting=drafting.sizes), [*records, *drafting.records], on_host, drafting.on_host
        )

    def shapes(self) -> list[list[Shape]]:
        families = self._attention_shapes()
        smallest = families[0][0]
        assert isinstance(smallest, MixedShape)
        for calls in self.state.families() if self.state else ():
            families.append([replace(smallest, state_calls=(call,)) for call in calls])
        if self.buckets.limits.drafts_by_model:
            # These run only part of the sampler, so they take the size of it that even a quick warm-up compiles whole.
            sampling = replace(smallest, samples=self.buckets.rows[-1])
            families.append([replace(sampling, drafting=sizes) for sizes in self._decode_sizes()])
        return families

    def _plan_attention(self, batch: FlatBatch) -> AttentionPlan:
        raise NotImplementedError

    def _plan_drafting(self, spans: Spans) -> DraftingPlan:
        raise NotImplementedError

    def _decode_sizes(self) -> list[tuple[int, ...]]:
        """Gives all that can occur: the rows, and then any block lists."""
        raise NotImplementedError

    def _attention_shapes(self) -> list[list[Shape]]:
        """The first is the smallest mixed step, with no call."""
        raise NotImplementedError
