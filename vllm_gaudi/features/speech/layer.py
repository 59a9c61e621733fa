"""Defines attention to the encoder's states, as a decoder layer sees it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_gaudi.step.opaque import Opaque


class CrossSpec(NamedTuple):
    heads: int
    head_size: int
    scale: float
    dtype: torch.dtype


class CrossLayer:
    """A module takes part by holding one as its attribute `cross`."""

    # The feature sets these.
    keys: Tensor  # [rows, heads, states, head_size]
    values: Tensor
    opaque: Opaque

    def __init__(self, spec: CrossSpec, project: Callable[[Tensor], tuple[Tensor, None]]) -> None:
        """`project` is vLLM's linear layer that gives each state's keys, and then its values."""
        self.spec = spec
        self._project = project

    def __call__(self, query: Tensor) -> Tensor:
        query = query.reshape(-1, self.spec.heads, self.spec.head_size)
        return self.opaque.call(query, (self.keys, self.values), ()).flatten(1)

    def keep(self, states: Tensor, row: Tensor) -> None:
        """`states` are one clip's, and `row` is [1]."""
        both = self._project(states)[0].view(1, -1, 2, self.spec.heads, self.spec.head_size)
        keys, values = both.transpose(1, 3).unbind(2)
        self.keys.index_copy_(0, row, keys)
        self.values.index_copy_(0, row, values)


def cross_layers(module: nn.Module) -> list[CrossLayer]:
    held = (getattr(child, "cross", None) for child in module.modules())
    return [layer for layer in held if isinstance(layer, CrossLayer)]
