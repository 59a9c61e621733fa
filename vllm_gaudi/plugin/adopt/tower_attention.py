"""Adopts a tower's attention. vLLM's own would read the segments' lengths from a card, and run each at its own size."""

from __future__ import annotations

from types import MethodType
from typing import TYPE_CHECKING

from torch import Tensor, nn

from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.two_way_attention import attend_in_segments, attend_segment_by_segment, attend_where
from vllm_gaudi.plugin.adopt.adopter import Adopter, type_name

_TYPES = (
    "vllm.model_executor.layers.attention.mm_encoder_attention.MMEncoderAttention",
    "vllm.model_executor.models.whisper.WhisperEncoderAttention",
)

if TYPE_CHECKING:  # this declares what we add to vLLM's layer
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

    class _TowerAttention(MMEncoderAttention):
        rule: AttentionRule
        fused: bool


def _adopt(layer: _TowerAttention, device: Device) -> None:
    layer.rule = AttentionRule(float(layer.scale))
    layer.fused = device.kernels.sdpa
    layer._forward_method = MethodType(_attend, layer)


def _attend(
    layer: _TowerAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Each input is [batch, tokens, ...]. A padded tower gives a bound on its segments' length as a plain number."""
    shape = query.shape
    query, key, value = (part.reshape(*part.shape[:2], -1, layer.head_size) for part in (query, key, value))
    if cu_seqlens is None:
        return attend_where(query, key, value, None, layer.rule, layer.fused).reshape(shape)
    if query.is_cpu:
        return attend_segment_by_segment(query, key, value, cu_seqlens.diff().tolist(), layer.rule).reshape(shape)
    longest = max_seqlen if isinstance(max_seqlen, int) else None
    return attend_in_segments(query, key, value, cu_seqlens, longest, layer.rule, layer.fused).reshape(shape)


TOWER_ATTENTION = Adopter(_TYPES, _adopt)


def holds_tower_attention(module: nn.Module) -> bool:
    return any(type_name(type(layer)) in _TYPES for layer in module.modules())
