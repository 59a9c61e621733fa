"""Defines what makes attention layers alike, and what may still differ between them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.step.opaque import OpExtras


@dataclass(frozen=True)
class AttentionSpec:
    """Layers of equal spec are of one *attention type*."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    rule: AttentionRule
    latent: bool = False  # each key is also its value, and is stored once
    fp8: bool = False
    sinks: bool = False
    expanded_sizes: tuple[int, int] | None = None  # of a head's query and result, if the layer expands its latent

    @property
    def query_size(self) -> int:
        return self.expanded_sizes[0] if self.expanded_sizes else self.head_size

    @property
    def result_size(self) -> int:
        return self.expanded_sizes[1] if self.expanded_sizes else self.head_size

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else self.dtype

    @property
    def cache_tensors(self) -> int:
        return 1 if self.latent else 2

    def block_bytes(self, block_size: int) -> int:
        return self.cache_tensors * block_size * self.kv_heads * self.head_size * self.cache_dtype.itemsize

    def working_block_bytes(self, block_size: int, decode_query_len: int) -> int:
        """Gives what a decode launch holds for a block beside its keys and values: scores, queries and results."""
        return self.heads * decode_query_len * 4 * torch.float32.itemsize * max(block_size, self.head_size // 2)

    def gathered_block_bytes(self, block_size: int, decode_query_len: int) -> int:
        """Gives what a decode launch holds at most for a listed block: a widened copy, or its queries and results."""
        copies = self.cache_tensors + (2 if self.rule.large_scores else 0)  # the keys once more, in float32
        vectors = max(copies * block_size * self.kv_heads, 2 * self.heads * decode_query_len)
        return vectors * self.head_size * self.dtype.itemsize


class LayerWeights(NamedTuple):
    """Holds the weights that one layer's attention itself needs."""

    sinks: Tensor | None = None  # [heads], float32: a score for each head that joins the softmax, and has no value
    to_keys: Tensor | None = None  # see `Expansion`
    to_values: Tensor | None = None

    def expansion(self) -> Expansion | None:
        return None if self.to_keys is None or self.to_values is None else Expansion(self.to_keys, self.to_values)

    def absorbed(self, query: Tensor) -> Tensor:
        expansion = self.expansion()
        return query if expansion is None else expansion.absorb(query)

    def projected(self, attended: Tensor) -> Tensor:
        expansion = self.expansion()
        return attended if expansion is None else expansion.project(attended)


class GroupPlace(NamedTuple):
    """Says where a layer finds its sections. All are None unless the model has several cache groups."""

    attention_group: Tensor | None = None  # each [1]
    tokens_offset: Tensor | None = None  # of the attention group's own tokens, with its cache group's slots
    record_offset: Tensor | None = None  # of its other sections


def join_extras(weights: LayerWeights, place: GroupPlace) -> OpExtras:
    """It names each weight. Under torch 2.11, a layer that unpacks a lasting named tuple cannot be replayed."""
    return (weights.sinks, weights.to_keys, weights.to_values, *place)


def split_extras(extras: OpExtras) -> tuple[LayerWeights, GroupPlace]:
    """The opaque op takes the two in one row."""
    count = len(LayerWeights._fields)
    return LayerWeights(*extras[:count]), GroupPlace(*extras[count:])
