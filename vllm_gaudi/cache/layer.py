"""Attention as a decoder layer sees it. Nothing here depends on which layer calls, so like layers share a graph.

In a decode step on a card, attention is traced into the layer's graph: one launch a layer. In a mixed step it hides
behind one opaque op. The CPU, where a launch costs nothing, takes the opaque op in every step.
"""

import torch
from torch import Tensor, nn

from vllm_gaudi.cache.fp8_scales import Fp8Scales
from vllm_gaudi.cache.opaque import AttentionSpec, OpaqueAttention
from vllm_gaudi.compile.region import mark_bucketed
from vllm_gaudi.ops import KVCache, paged_attention
from vllm_gaudi.ops.bounds import BOUND
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import BLOCKS


class LayerAttention:
    """One layer's attention and its cache. A module takes part by holding one as its attribute `paged`."""

    cache: KVCache
    opaque: OpaqueAttention  # shared by all layers of this spec

    def __init__(self, spec: AttentionSpec, scales: Fp8Scales | None = None) -> None:
        assert spec.fp8 == (scales is not None)
        self.spec = spec
        self.scales = scales

    def allocate(self, blocks: int, block_size: int, device: str) -> None:
        spec = self.spec
        shape = (blocks * block_size, spec.kv_heads, spec.head_size)
        tensors = [torch.zeros(shape, dtype=spec.cache_dtype, device=device) for _ in range(spec.cache_tensors)]
        self.cache = KVCache.of(tensors, block_size, self.scales.limit if self.scales else BOUND)
        mark_bucketed(tensors)  # the small cache of start-up shares the real one's traces

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [tokens, heads * head_size] or [tokens, heads, head_size]; the result is the former."""
        spec = self.spec
        query = query.reshape(-1, spec.heads, spec.head_size)
        key = key.reshape(-1, spec.kv_heads, spec.head_size)
        value = value.reshape(-1, spec.kv_heads, spec.head_size)
        scales = self.scales
        if scales is None:
            return self._attend(query, key, value).flatten(1)
        output = self._attend(scales.for_queries(query), key / scales.keys, value / scales.values)
        return scales.for_results(output).flatten(1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        step = current_step()
        self.cache.write(step.slot_mapping, key, value)
        if not step.block_ranges:
            return self.opaque.attend(query, self.cache)
        kind = self.opaque.kind
        block_list = BLOCKS.read(step.buffer, step.block_ranges[kind] + step.record_offsets[kind])
        return paged_attention(query, step.positions, self.cache, block_list, self.spec.rule)


def attention_layers(module: nn.Module) -> list[LayerAttention]:
    held = (getattr(child, "paged", None) for child in module.modules())
    return [layer for layer in held if isinstance(layer, LayerAttention)]
