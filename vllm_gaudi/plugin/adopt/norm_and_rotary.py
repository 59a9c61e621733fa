"""Points vLLM's norm and rotary layers at our ops."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.mrope import apply_interleaved_rope

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.images.axes import AXIS_POSITIONS_INPUT
from vllm_gaudi.features.long_rope.tables import table_rows
from vllm_gaudi.ops import rms_norm
from vllm_gaudi.ops.rotary import rotation
from vllm_gaudi.plugin.adopt.adopter import Adopter
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.step.context import step_input

_NORMS = "vllm.model_executor.layers.layernorm"
_TRANSFORMERS_NORMS = "vllm.model_executor.models.transformers.fusers.rms_norm"  # these gather a split input first
_ROTARY = "vllm.model_executor.layers.rotary_embedding"
_ROTARY_TYPES = (  # they differ only in how they fill their table
    f"{_ROTARY}.base.RotaryEmbedding",
    f"{_ROTARY}.deepseek_scaling_rope.DeepseekScalingRotaryEmbedding",
    f"{_ROTARY}.dynamic_ntk_alpha_rope.DynamicNTKAlphaRotaryEmbedding",
    f"{_ROTARY}.dynamic_ntk_scaling_rope.DynamicNTKScalingRotaryEmbedding",
    f"{_ROTARY}.gemma4_rope.Gemma4RotaryEmbedding",
    f"{_ROTARY}.linear_scaling_rope.LinearScalingRotaryEmbedding",
    f"{_ROTARY}.llama3_rope.Llama3RotaryEmbedding",
    f"{_ROTARY}.ntk_scaling_rope.NTKScalingRotaryEmbedding",
    f"{_ROTARY}.yarn_scaling_rope.YaRNScalingRotaryEmbedding",
    *vllm_version.own_rotary_types,
)

if TYPE_CHECKING:  # these declare what we add to vLLM's layers
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

    class _Norm(RMSNorm):
        fused: bool

    class _GroupedNorm(_Norm):
        group_size: int
        ones: Tensor

    class _Rotary(RotaryEmbedding):
        fused: bool

    class _AxisRotary(MRotaryEmbedding, _Rotary):  # type: ignore[misc]
        column_axes: Tensor

    class _LongRotary(_Rotary):
        long_short_cos_sin_cache: Tensor
        original_max_position_embeddings: int
        use_long_rope: bool
        has_both_tables: bool


def _adopt_plain_norm(layer: _Norm, device: Device) -> None:
    if layer.has_weight and layer.variance_size_override is None:
        _redirect(layer, _plain_norm, device.kernels.rms_norm)


def _adopt_gemma_norm(layer: _Norm, device: Device) -> None:
    _redirect(layer, _gemma_norm, device.kernels.rms_norm)


def _adopt_grouped_norm(layer: _GroupedNorm, device: Device) -> None:
    layer.fused = device.kernels.rms_norm
    layer.register_buffer("ones", layer.weight.new_ones(layer.group_size), persistent=False)
    layer.forward = MethodType(_grouped_norm, layer)


def _adopt_rotary(layer: _Rotary, device: Device) -> None:
    _redirect(layer, _rotary, device.kernels.rotary)


def _adopt_multi_axis_rotary(layer: _AxisRotary, device: Device) -> None:
    _adopt_rotary(layer, device)
    if layer.mrope_section:
        axes = torch.arange(3)
        if layer.mrope_interleaved:
            by_pair = apply_interleaved_rope(axes[:, None].expand(-1, layer.rotary_dim // 2), layer.mrope_section)
        else:
            by_pair = axes.repeat_interleave(torch.tensor(layer.mrope_section))
        layer.column_axes = by_pair.repeat(2).to(device.type)  # of the table: cosines, then sines


def _adopt_long_rotary(layer: _LongRotary, device: Device) -> None:
    """It keeps the table that vLLM would take. The feature `LongRope` puts the short one before that."""
    short_length = layer.original_max_position_embeddings
    short = layer.long_short_cos_sin_cache[:short_length].clone()
    long = layer.long_short_cos_sin_cache[short_length:].clone()
    del layer.long_short_cos_sin_cache
    layer.short_cos_sin_cache = short
    layer.cos_sin_cache = long if layer.use_long_rope else short
    layer.has_both_tables = False
    layer.is_neox_style = True
    layer.fused = device.kernels.rotary
    layer.forward = MethodType(_long_rotary, layer)


def give_each_axis_its_position(layer: MRotaryEmbedding) -> None:
    """Has the layer read a position for each axis, as a model that takes images needs.

    For text alone all axes are equal.
    """
    vars(layer)["_forward_method"] = MethodType(_multi_axis_rotary, layer)


PLAIN_NORM = Adopter((f"{_NORMS}.RMSNorm", f"{_TRANSFORMERS_NORMS}.TPAwareRMSNorm"), _adopt_plain_norm)
GEMMA_NORM = Adopter((f"{_NORMS}.GemmaRMSNorm", f"{_TRANSFORMERS_NORMS}.TPAwareGemmaRMSNorm"), _adopt_gemma_norm)
GROUPED_NORM = Adopter(vllm_version.grouped_norm_types, _adopt_grouped_norm)
ROTARY = Adopter(_ROTARY_TYPES, _adopt_rotary)
LONG_ROTARY = Adopter((f"{_ROTARY}.phi3_long_rope_scaled_rope.Phi3LongRoPEScaledRotaryEmbedding",), _adopt_long_rotary)
MULTI_AXIS_ROTARY = Adopter((f"{_ROTARY}.mrope.MRotaryEmbedding",), _adopt_multi_axis_rotary)


def _redirect(layer: _Norm | _Rotary, forward: Callable[..., object], fused: bool) -> None:
    layer.fused = fused
    vars(layer)["_forward_method"] = MethodType(forward, layer)


def _norm(layer: _Norm, weight: Tensor, x: Tensor, residual: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    if residual is not None:
        x = x + residual
    normed = rms_norm(x, weight, layer.variance_epsilon, fused=layer.fused)
    return normed if residual is None else (normed, x)


def _plain_norm(layer: _Norm, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(layer, layer.weight, x, residual)


def _gemma_norm(layer: _Norm, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    return _norm(layer, 1 + layer.weight.float(), x, residual)


def _grouped_norm(layer: _GroupedNorm, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    """Each group of features has a norm of its own. vLLM's layer calls a GPU's kernel for that."""
    if residual is not None:
        x = x + residual
    groups = x.unflatten(-1, (-1, layer.group_size))
    normed = rms_norm(groups, layer.ones, layer.variance_epsilon, fused=layer.fused).flatten(-2) * layer.weight
    return normed if residual is None else (normed, x)


def _rotary(
    layer: _Rotary, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    return _turn(layer, layer.cos_sin_cache.index_select(0, positions.flatten()), query, key)


def _long_rotary(layer: _LongRotary, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
    return _rotary(layer, table_rows(positions) if layer.has_both_tables else positions, query, key)


def _multi_axis_rotary(
    layer: _AxisRotary, positions: Tensor, query: Tensor, key: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Each column of the table is read at the position of its own axis."""
    by_axis = step_input(AXIS_POSITIONS_INPUT)
    time, height, width = layer.cos_sin_cache.index_select(0, by_axis.flatten()).unflatten(0, (-1, 3)).unbind(1)
    entries = torch.where(layer.column_axes == 0, time, torch.where(layer.column_axes == 1, height, width))
    return _turn(layer, entries, query, key)


def _turn(layer: _Rotary, entries: Tensor, query: Tensor, key: Tensor | None) -> tuple[Tensor, Tensor | None]:
    cos, sin = entries.to(query.dtype).chunk(2, dim=-1)
    rotate = rotation(cos, sin, interleaved=not layer.is_neox_style, fused=layer.fused)

    def turn(x: Tensor) -> Tensor:
        return rotate(x.reshape(cos.shape[0], -1, layer.head_size)).reshape(x.shape)

    if key is not None and key.is_cpu and key.dim() == query.dim() == 2:  # there, one copy is cheaper than two turns
        query, key = turn(torch.cat((query, key), dim=1)).split((query.shape[1], key.shape[1]), dim=1)
        return query, key
    return turn(query), None if key is None else turn(key)
