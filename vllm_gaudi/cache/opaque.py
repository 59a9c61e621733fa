"""The op behind which attention hides from the compiler, so that a layer's graph depends on the token count alone."""

import itertools
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_gaudi.ops import AttentionRule, KVCache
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

    def block_bytes(self, block_size: int) -> int:
        return 2 * block_size * self.kv_heads * self.head_size * self.dtype.itemsize


class OpaqueAttention:
    """Serves all layers of one kind. `attend` is traced into a layer's graph, and `run` is what the op does."""

    def __init__(self, kind: int) -> None:
        self.kind = kind
        self.handle = next(_handles)
        _live[self.handle] = self

    def attend(self, queries: Tensor, cache: KVCache) -> Tensor:
        """[tokens, heads, head_size], in and out."""
        token_range = current_step().token_range
        return torch.ops.vllm_gaudi.opaque_attention(queries, cache.keys, cache.values, token_range, self.handle)

    def run(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        raise NotImplementedError


def _run(queries: Tensor, keys: Tensor, values: Tensor, tokens: Tensor, handle: int) -> Tensor:
    return _live[handle].run(queries, keys, values)


def _result_shape(queries: Tensor, keys: Tensor, values: Tensor, tokens: Tensor, handle: int) -> Tensor:
    return queries.new_empty(tokens.shape[0], *queries.shape[1:])


# The namespace must never be `custom_op`, whose ops the bridge keeps inside a graph.
_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("opaque_attention(Tensor queries, Tensor keys, Tensor values, Tensor tokens, int handle) -> Tensor")
_library.impl("opaque_attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gaudi::opaque_attention", _result_shape, lib=_library)
