"""Defines the memory of the KV cache.

All cache groups take their pages from one pool, so their layers share tensors.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.compile.compiler import share


class CacheGroup(NamedTuple):
    """It is layers with one block table. A page that the scheduler gives it is that page of each of its layers."""

    layers: Sequence[LayerAttention]
    blocks_per_page: int = 1  # more where the layers are narrower than another group's

    def page_bytes(self, block_size: int) -> int:
        return self.blocks_per_page * sum(layer.block_bytes(block_size) for layer in self.layers)


def allocate_pool(groups: Sequence[CacheGroup], pages: int, block_size: int, device: str) -> list[Tensor]:
    """The first layers of all groups share their tensors, and so do the second ones, and so on. Gives each once."""
    pool: list[Tensor] = []
    for sharers in zip_longest(*(group.layers for group in groups)):
        tensors: list[Tensor] = []
        for group, layer in zip(groups, sharers, strict=True):
            if layer is None:
                continue
            spec = layer.spec
            shape = (pages * group.blocks_per_page * block_size, spec.kv_heads, spec.head_size)
            is_first = not tensors
            if is_first:
                tensors = [torch.zeros(shape, dtype=spec.cache_dtype, device=device) for _ in range(spec.cache_tensors)]
            elif tensors[0].shape != shape:
                tensors = [tensor.view(shape).detach() for tensor in tensors]
            share(*tensors)  # so that the small cache of start-up shares the real one's traces
            layer.use(tensors, block_size)
            if is_first:
                pool += layer.tensors()
    return pool
