"""The paged KV cache as the runner sees it. A card and the CPU each have their own way to attend over it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vllm_gaudi.cache.base import Cache, CachePlan, Records
from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.opaque import Opaque
from vllm_gaudi.cache.pool import CacheGroup, allocate_pool
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.layout import LaneSize, Layout, Tokens
from vllm_gaudi.step.shapes import MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch, Spans


class AttentionPlan(NamedTuple):
    shape: Shape  # the smallest that holds the step
    records: Sequence[Sequence[Records]]  # for each lane that the step buffer holds: its sections, in order
    on_host: list[Any]  # for each lane


class DraftingPlan(NamedTuple):
    sizes: tuple[int, ...]  # see `DecodeShape.drafting`
    records: Sequence[Records]
    on_host: list[Any]


class Lane(NamedTuple):
    """The layers of one kind within one cache group. They read the same blocks."""

    kind: int
    group: int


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
        assert not (buckets.limits.drafts and (self.grouped or state)), "drafts need one block table, and no state"
        self.block_tables = [BlockTable(buckets.limits, group.blocks_per_page) for group in self.groups]
        self.specs = list(dict.fromkeys(layer.spec for layer in layers))  # by kind
        group_of = {layer: index for index, group in enumerate(self.groups) for layer in group.layers}
        self._lane_of = {layer: Lane(self.specs.index(layer.spec), group_of[layer.source or layer]) for layer in layers}
        self.lanes = sorted(set(self._lane_of.values()))

    def _lay_out(self, most_records: Sequence[int] | None) -> None:
        """`most_records` is for each kind. None if attention reads nothing from the step buffer but its slots."""
        lanes = self.lanes if most_records or self.grouped else []
        sizes = [LaneSize(lane.kind, most_records[lane.kind] if most_records else 0) for lane in lanes]
        self.layout = Layout(self.buckets, sizes, self.grouped, self.state.most_records() if self.state else 0)

    def _connect(self, by_kind: Sequence[Opaque]) -> None:
        for layer, lane in self._lane_of.items():
            layer.kind = lane.kind
            layer.opaque = by_kind[lane.kind]
            layer.layout = self.layout
            if self.grouped:
                layer.lane = self.device.upload(np.array([self.lanes.index(lane)]))

    def allocate(self, pages: int) -> None:
        allocate_pool(self.groups, pages, self.buckets.limits.block_size, self.device.type)
        for layer in self.layers:
            if layer.source:
                layer.cache = layer.source.cache

    def slot_mapping(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        return self.block_tables[0].slot_mapping(rows, positions)

    def plan(self, batch: FlatBatch) -> CachePlan:
        shape, by_lane, on_host = self._plan_attention(batch)
        if self.grouped:
            rows = batch.rows()
            positions = batch.positions()
            own_tokens = [Tokens(rows, positions, table.slot_mapping(rows, positions)) for table in self.block_tables]
            by_lane = [[own_tokens[lane.group], *records] for lane, records in zip(self.lanes, by_lane, strict=True)]
        records = [section for sections in by_lane for section in sections]
        if self.state:
            pieces, state_records = self.state.cut(batch)
            records += state_records
            shape = replace(shape, state_pieces=pieces) if isinstance(shape, MixedShape) else shape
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
        for pieces in self.state.pieces() if self.state else ():
            families.append([replace(smallest, state_pieces=(piece,)) for piece in pieces])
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
        """All that can occur: the rows, and then any block lists."""
        raise NotImplementedError

    def _attention_shapes(self) -> list[list[Shape]]:
        """The first is the smallest mixed step, with no piece."""
        raise NotImplementedError
