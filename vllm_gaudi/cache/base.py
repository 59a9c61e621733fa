"""Defines what the runner needs of a model's attention, whether or not that keeps a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.context import HostAttention
from vllm_gaudi.step.layout import Filled, Layout
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import FlatBatch


class CachePlan(NamedTuple):
    shape: Shape  # the smallest that holds the step
    records: list[Filled]  # of the sections after the tokens
    on_host: HostAttention
    drafting_on_host: HostAttention = ()


class Cache:
    buckets: Buckets
    device: Device
    layout: Layout
    groups: Sequence[CacheGroup] = ()
    block_tables: Sequence[BlockTable] = ()
    state: RowState | None = None
    pool: Sequence[Tensor] = ()  # each tensor once
    pages = 0  # in the pool

    @property
    def parts(self) -> Sequence[Part]:
        return self.block_tables

    def allocate(self, pages: int) -> None:
        raise NotImplementedError

    def slot_mapping(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        """Says where the first cache group keeps these tokens. Only padding has slot 0."""
        raise NotImplementedError

    def plan(self, batch: FlatBatch) -> CachePlan:
        raise NotImplementedError

    def shapes(self) -> list[list[Shape]]:
        """Gives shapes that between them hold every recipe of the model: a list for each family, smallest first."""
        raise NotImplementedError
