"""Routes vLLM's Attention layers to ours."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionType

from vllm_gaudi.cache.paged import LayerAttention
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.plugin import compat
from vllm_gaudi.plugin.adopt.transformers_backend import attach_attention
from vllm_gaudi.plugin.platform.refusals import refuse_any, unsupported
from vllm_gaudi.step.context import AttentionSpec


class GaudiAttentionBackend(AttentionBackend):
    """vLLM builds an Attention layer only if it has a backend. The runner builds its own metadata and cache."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["AttentionArguments"]:
        return AttentionArguments

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return AttentionMetadataBuilder


class AttentionArguments(AttentionImpl):
    """Keeps what the layer does not, and refuses what we cannot do while the model is built, before weights load."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        asked = {
            "ALiBi attention": alibi_slopes is not None,
            "attention that is not causal": attn_type != AttentionType.DECODER,
            "layers that share a KV cache": kv_sharing_target_layer_name is not None,
            **{f"attention with {name}": value is not None for name, value in others.items()},
        }
        refuse_any(asked)
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.soft_cap = scale, logits_soft_cap

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise unsupported("models that call the attention backend directly")


class PagedAttention(Attention):
    """vLLM's own forward looks the layer up by name, which would give each layer a graph of its own."""

    paged: LayerAttention

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, output_shape: Any = None, output_dtype: Any = None
    ) -> Tensor:
        output = self.paged(query, key, value)
        output = output if output_dtype is None else output.to(output_dtype)
        return output if output_shape is None else output.view(-1, output_shape[-1])


def adopt_attention(model: nn.Module) -> dict[str, Attention]:
    """Attention is not a pluggable layer, so each instance changes class. Returns them by name."""
    if compat.KEEPS_ATTENTION_APART:
        attach_attention(model)
    layers = {}
    for layer in model.modules():
        if not isinstance(layer, AttentionLayerBase):
            continue
        if type(layer).forward is not Attention.forward or not isinstance(layer.impl, AttentionArguments):
            raise unsupported(f"{type(layer).__name__} layers")
        if layer.head_size_v != layer.head_size:
            raise unsupported("value heads of another size than key heads")
        chunk = getattr(layer, "attention_chunk_size", None)
        rule = AttentionRule(float(layer.impl.scale), layer.sliding_window, chunk, layer.impl.soft_cap)
        layer.sliding_window = None  # a window is only a mask here, so vLLM must plan one block table for all layers
        layer.__class__ = PagedAttention
        layer.paged = LayerAttention(
            AttentionSpec(layer.num_heads, layer.num_kv_heads, layer.head_size, layer.dtype, rule)
        )
        layers[layer.layer_name] = layer
    if not layers:
        raise unsupported("models without attention layers of vLLM's")
    return layers
