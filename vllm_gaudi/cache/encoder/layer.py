"""Defines an encoder's attention as its layers see it, and the cache that it does not have."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.opaque import Opaque
from vllm_gaudi.step.types import FlatBatch, Run


class EncoderAttention:
    """A module takes part by holding one as its attribute `two_way`."""

    opaque: Opaque  # set by the `NoCache`, and shared by all layers of this attention type

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and gives the same shapes as `LayerAttention`."""
        spec = self.spec
        query = query.reshape(-1, spec.heads, spec.head_size)
        key = key.reshape(-1, spec.kv_heads, spec.head_size)
        value = value.reshape(-1, spec.kv_heads, spec.head_size)
        return self.opaque.call(query, (key, value), ()).flatten(1)


def encoder_layers(module: nn.Module) -> list[EncoderAttention]:
    held = (getattr(child, "two_way", None) for child in module.modules())
    return [layer for layer in held if isinstance(layer, EncoderAttention)]


class NoCache(Cache):
    def __init__(self, layers: Sequence[EncoderAttention], buckets: Buckets, device: Device) -> None:
        self.buckets = buckets
        self.device = device
        self._layers = layers
        self._specs = list(dict.fromkeys(layer.spec for layer in layers))  # by attention type

    def _connect(self, by_type: Sequence[Opaque]) -> None:
        for layer in self._layers:
            layer.opaque = by_type[self._specs.index(layer.spec)]

    def allocate(self, pages: int) -> None:
        """There is nothing to keep."""

    def slot_mapping(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        return np.ones_like(positions)


def texts_of(batch: FlatBatch) -> list[Run]:
    texts = [*batch.decodes.runs(), *batch.chunks]  # here a decode is a text of one token
    assert not any(text.start for text in texts), "an encoder was given part of a text"
    return texts
