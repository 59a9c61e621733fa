"""Points vLLM's norm and rotary layers at our ops.

`register_oot` goes by exact class name, which would miss every subclass that only computes another rotary table. So
each instance is matched by the `forward_native` it inherits; one that overrides it keeps vLLM's plain torch.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import rms_norm, rotary


def adopt_layers(model: nn.Module, device: Device) -> None:
    for layer in model.modules():
        native = getattr(type(layer), "forward_native", None)
        if native is RMSNorm.forward_native and layer.has_weight and layer.variance_size_override is None:
            _redirect(layer, _plain_norm, device.kernels.rms_norm)
        elif native is GemmaRMSNorm.forward_native:
            _redirect(layer, _gemma_norm, device.kernels.rms_norm)
        elif native is RotaryEmbedding.forward_native:
            _redirect(layer, _rotary, device.kernels.rotary)


def _redirect(layer: Any, forward: Any, fused: bool) -> None:
    layer.fused = fused
    layer._forward_method = MethodType(forward, layer)


def _norm(layer: Any, weight: Tensor, x: Tensor, residual: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    if residual is not None:
        x = x + residual
    normed = rms_norm(x, weight, layer.variance_epsilon, fused=layer.fused)
    return normed if residual is None else (normed, x)


def _plain_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(layer, layer.weight, x, residual)


def _gemma_norm(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(layer, 1 + layer.weight.float(), x, residual)


def _rotary(layer: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    cos, sin = layer.cos_sin_cache.index_select(0, positions.flatten()).to(query.dtype).chunk(2, dim=-1)

    def turn(x: Tensor) -> Tensor:
        heads = x.reshape(cos.shape[0], -1, layer.head_size)
        return rotary(heads, cos, sin, interleaved=not layer.is_neox_style, fused=layer.fused).reshape(x.shape)

    if key is not None and key.is_cpu and key.dim() == query.dim() == 2:  # there, one copy is cheaper than two turns
        query, key = turn(torch.cat((query, key), dim=1)).split((query.shape[1], key.shape[1]), dim=1)
        return query, key
    return turn(query), None if key is None else turn(key)
