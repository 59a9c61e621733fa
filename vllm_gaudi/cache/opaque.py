"""The op behind which attention hides from the compiler, so that a layer's graph depends on the token count alone."""

import itertools
import weakref
from collections.abc import MutableMapping

import torch
from torch import Tensor

from vllm_gaudi.ops import KVCache
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.context import AttentionSpec, StepView

_handles = itertools.count()
_live: MutableMapping[int, "OpaqueAttention"] = weakref.WeakValueDictionary()


class OpaqueAttention:
    """Serves all layers of one spec. `attend` is traced into a layer's graph, and `run` is what the op does."""

    def __init__(self, spec: AttentionSpec, step: StepView, buckets: Buckets) -> None:
        self.rule, self.step = spec.rule, step
        self.rows, self.block_size = buckets.rows[-1], buckets.limits.block_size
        self.handle = next(_handles)
        _live[self.handle] = self

    def attend(self, queries: Tensor, cache: KVCache) -> Tensor:
        """[tokens, heads, head_size], in and out."""
        return torch.ops.vllm_gaudi.opaque_attention(queries, cache.keys, cache.values, self.step.tokens, self.handle)

    def run(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        raise NotImplementedError


def _run(queries: Tensor, keys: Tensor, values: Tensor, tokens: Tensor, handle: int) -> Tensor:
    return _live[handle].run(queries, keys, values)


def _result_shape(queries: Tensor, keys: Tensor, values: Tensor, tokens: Tensor, handle: int) -> Tensor:
    return queries.new_empty(tokens.shape[0], *queries.shape[1:])


_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("opaque_attention(Tensor queries, Tensor keys, Tensor values, Tensor tokens, int handle) -> Tensor")
_library.impl("opaque_attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gaudi::opaque_attention", _result_shape, lib=_library)
