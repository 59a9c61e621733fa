"""The paged KV cache as the runner sees it. A card and the CPU each have their own way to attend over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.opaque import OpaqueAttention
from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.layout import Layout
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import FlatBatch


class AttentionPlan(NamedTuple):
    shape: Shape  # the smallest that holds the step
    records: Sequence[tuple[Any, ...]]  # for the attention's sections of the step buffer, in order
    on_host: list[Any]


class PagedCache:
    """Owns the block table and every layer's keys and values."""

    layout: Layout

    def __init__(self, layers: Sequence[LayerAttention], buckets: Buckets, device: Device) -> None:
        self.layers = layers
        self.buckets = buckets
        self.device = device
        self.block_table = BlockTable(buckets.limits)
        self.specs = list(dict.fromkeys(layer.spec for layer in layers))  # by kind

    def _connect(self, by_kind: Sequence[OpaqueAttention]) -> None:
        for layer in self.layers:
            layer.opaque = by_kind[self.specs.index(layer.spec)]

    def allocate(self, blocks: int) -> None:
        for layer in self.layers:
            layer.allocate(blocks, self.block_table.block_size, self.device.type)

    def plan(self, batch: FlatBatch) -> AttentionPlan:
        raise NotImplementedError

    def shapes(self) -> list[list[Shape]]:
        """Shapes that between them hold every recipe of the model's graphs: a list for each family, smallest first."""
        raise NotImplementedError
