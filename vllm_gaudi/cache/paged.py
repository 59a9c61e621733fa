"""Attention as a decoder layer sees it. Nothing here depends on which layer calls, so like layers share a graph.

In a decode step on a card, attention is traced into the layer's graph: one launch a layer. In a mixed step it hides
behind one opaque op. The CPU, where a launch costs nothing, takes the opaque op in every step.
"""

from torch import Tensor

from vllm_gaudi.cache.opaque import OpaqueAttention
from vllm_gaudi.compile.compiler import mark_bucketed
from vllm_gaudi.ops import BlockList, KVCache, paged_attention
from vllm_gaudi.step.context import AttentionSpec, StepView
from vllm_gaudi.step.layout import read


class LayerAttention:
    """One layer's attention and its cache. A module takes part by holding one as its attribute `paged`."""

    cache: KVCache
    step: StepView
    opaque: OpaqueAttention

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    def allocate(self, blocks: int, block_size: int, device: str) -> None:
        self.cache = KVCache.zeros(blocks, block_size, self.spec.kv_heads, self.spec.head_size, self.spec.dtype, device)
        mark_bucketed((self.cache.keys, self.cache.values))  # the small cache of start-up shares the real one's traces

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [tokens, heads * head_size] or [tokens, heads, head_size]; the result is the former."""
        spec, step, cache = self.spec, self.step, self.cache
        query = query.reshape(-1, spec.heads, spec.head_size)
        cache.write(step.slots, *(x.reshape(-1, spec.kv_heads, spec.head_size) for x in (key, value)))
        if step.blocks is not None:
            listed = BlockList(*read(step.board, step.cursor, step.blocks))
            return paged_attention(query, step.positions, cache, listed, spec.rule).flatten(1)
        return self.opaque.attend(query, cache).flatten(1)
