"""The op behind which attention hides from the compiler, so that a layer's graph depends on the token count alone."""

import itertools
import weakref
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_gaudi.ops import AttentionRule, KVCache
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.step.context import current_step

_handles = itertools.count()
_live: MutableMapping[int, "OpaqueAttention"] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class AttentionSpec:
    """Layers of equal spec are of one *kind*."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    rule: AttentionRule
    latent: bool = False  # each key is also its value, and is stored once
    fp8: bool = False

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else self.dtype

    @property
    def cache_tensors(self) -> int:
        return 1 if self.latent else 2

    def block_bytes(self, block_size: int) -> int:
        return self.cache_tensors * block_size * self.kv_heads * self.head_size * self.cache_dtype.itemsize

    def gathered_block_bytes(self, block_size: int) -> int:
        """The more of what a decode launch holds for a listed block: a widened copy, or its queries and results."""
        vectors = max(self.cache_tensors * block_size * self.kv_heads, 2 * self.heads)
        return vectors * self.head_size * self.dtype.itemsize


class OpaqueAttention:
    """Serves all layers of one kind. `attend` is traced into a layer's graph, and `run` is what the op does."""

    def __init__(self, kind: int) -> None:
        self.kind = kind
        self.handle = next(_handles)
        _live[self.handle] = self

    def attend(self, queries: Tensor, cache: KVCache) -> Tensor:
        """[tokens, heads, head_size], in and out."""
        token_range = current_step().token_range
        return torch.ops.vllm_gaudi.opaque_attention(queries, cache.tensors(), token_range, self.handle)

    def run(self, queries: Tensor, stored: tuple[Tensor, ...]) -> Tensor:
        raise NotImplementedError


def _run(queries: Tensor, stored: Sequence[Tensor], tokens: Tensor, handle: int) -> Tensor:
    return _live[handle].run(queries, tuple(stored))


def _result_shape(queries: Tensor, stored: Sequence[Tensor], tokens: Tensor, handle: int) -> Tensor:
    return queries.new_empty(tokens.shape[0], *queries.shape[1:])


# The namespace must never be `custom_op`, whose ops the bridge keeps inside a graph.
_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("opaque_attention(Tensor queries, Tensor[] stored, Tensor tokens, int handle) -> Tensor")
_library.impl("opaque_attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gaudi::opaque_attention", _result_shape, lib=_library)
