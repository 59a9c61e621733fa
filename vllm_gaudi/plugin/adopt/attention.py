"""Routes vLLM's Attention layers to ours."""

from dataclasses import replace
from typing import Any, TypeAlias, TypeGuard

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.v1.attention.backend import AttentionType

from vllm_gaudi.cache.encoder.layer import EncoderAttention, encoder_layers
from vllm_gaudi.cache.fp8_scales import Fp8Scales
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import StartupError, refuse_any, unsupported
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.plugin.adopt.adopter import Adopter, type_name
from vllm_gaudi.plugin.adopt.attention_backend import AttentionArguments
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES
from vllm_gaudi.plugin.quantization.cache_scales import CacheScales


class PagedAttention(Attention):
    """vLLM's own forward looks the layer up by name, which would give each layer a graph of its own."""

    paged: LayerAttention

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output_shape: torch.Size | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        output = self.paged(query, key, value)
        output = output if output_dtype is None else output.to(output_dtype)
        return output if output_shape is None else output.view(-1, output_shape[-1])


# Latent attention is no subclass, but has all that the runner and vLLM's planner ask of a layer with a cache.
CachedLayer: TypeAlias = PagedAttention


class TwoWayAttention(Attention):
    two_way: EncoderAttention

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:  # type: ignore[override]
        return self.two_way(query, key, value)


def _adopt(layer: Attention, device: Device) -> None:
    """Attention is not a pluggable layer, so the instance changes class."""
    if not isinstance(layer.impl, AttentionArguments):
        raise unsupported(f"attention layers on the backend {type(layer.impl).__name__}")
    rule = AttentionRule(
        scale=float(layer.impl.scale),
        window=layer.sliding_window,
        chunk=getattr(layer, "attention_chunk_size", None),
        soft_cap=layer.impl.soft_cap,
    )
    sinks = None if layer.impl.sinks is None else layer.impl.sinks.data.float()
    spec = AttentionSpec(
        layer.num_heads, layer.num_kv_heads, layer.head_size, layer.dtype, rule, sinks=sinks is not None
    )
    if layer.attn_type == AttentionType.ENCODER_ONLY:
        _adopt_encoder(layer, spec)
        return
    layer.__class__ = PagedAttention
    assert isinstance(layer, PagedAttention)
    if layer.kv_sharing_target_layer_name is None:
        layer.paged = cached_layer(layer, spec, device, sinks)
        return
    source = (
        get_current_vllm_config().compilation_config.static_forward_context[layer.kv_sharing_target_layer_name].paged
    )
    if source.spec.rule.window not in (None, rule.window):
        raise unsupported("layers that read another's cache beyond that layer's window")
    layer.paged = LayerAttention(replace(spec, fp8=source.spec.fp8), source.scales, sinks, source.source or source)


def _adopt_encoder(layer: Attention, spec: AttentionSpec) -> None:
    refuse_any(
        {
            "an encoder's attention with sinks": spec.sinks,
            "an FP8 cache for an encoder, which has no cache (--kv-cache-dtype)": layer.kv_cache_dtype in FP8_CACHES,
        }
    )
    layer.__class__ = TwoWayAttention
    assert isinstance(layer, TwoWayAttention)
    layer.two_way = EncoderAttention(spec)


def cached_layer(
    layer: Any, spec: AttentionSpec, device: Device, sinks: Tensor | None = None, expansion: Expansion | None = None
) -> LayerAttention:
    return LayerAttention(*with_cache_type(layer, spec, device), sinks, expansion=expansion)


def with_cache_type(layer: Any, spec: AttentionSpec, device: Device) -> tuple[AttentionSpec, Fp8Scales | None]:
    """Gives the spec with an FP8 cache if the layer was built for one, and then the checkpoint's scales, or else 1."""
    if layer.kv_cache_dtype not in FP8_CACHES:
        return spec, None
    method = getattr(layer, "quant_method", None)
    given = method.take(layer) if isinstance(method, CacheScales) else None
    keys, values = (scales.expand(spec.kv_heads) for scales in given or [torch.ones(1, dtype=torch.float32)] * 2)
    return replace(spec, fp8=True), Fp8Scales.for_device(keys, values, device.fp8_limit, device.type)


ATTENTION = Adopter(tuple(map(type_name, (Attention, ChunkedLocalAttention, EncoderOnlyAttention))), _adopt)


def _has_a_cache(layer: nn.Module) -> TypeGuard[CachedLayer]:
    return isinstance(getattr(layer, "paged", None), LayerAttention)


def adopted_attention(model: nn.Module) -> dict[str, CachedLayer]:
    """Gives the layers that keep a cache, by the names under which vLLM knows them."""
    paged = [layer for layer in model.modules() if _has_a_cache(layer)]
    layers = {layer.layer_name: layer for layer in paged if layer.paged.writes}
    is_encoder = bool(encoder_layers(model))
    if not (layers or is_encoder):
        refusal = unsupported("models, or stages of a pipeline, without attention layers of vLLM's")
        raise StartupError(f"{refusal} In a pipeline, lower --pipeline-parallel-size.")
    refuse_any({"models with both causal and two-way attention layers": layers and is_encoder})
    return layers
