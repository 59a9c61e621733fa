"""Routes a decoder's attention to its encoder's states to ours."""

from types import MethodType
from typing import Any

from torch import Tensor, nn

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import unsupported
from vllm_gaudi.features.speech.layer import CrossLayer, CrossSpec
from vllm_gaudi.plugin.adopt.adopter import Adopter


def _attend(layer: Any, query: Tensor, key: None, value: None) -> Tensor:
    return layer.cross(query)


def _adopt_owner(owner: Any, device: Device) -> None:
    """The owner projects the states only if it is given some, which it never is."""
    layer = owner.attn
    spec = CrossSpec(layer.num_heads, layer.head_size, float(layer.impl.scale), layer.dtype)
    layer.cross = CrossLayer(spec, owner.kv_proj)
    layer.forward = MethodType(_attend, layer)


def _require_adopted(layer: nn.Module, device: Device) -> None:
    if not hasattr(layer, "cross"):
        raise unsupported("attention to an encoder of this kind")


CROSS_ATTENTION = (
    Adopter(("vllm.model_executor.models.whisper.WhisperCrossAttention",), _adopt_owner),
    Adopter(("vllm.model_executor.layers.attention.cross_attention.CrossAttention",), _require_adopted),
)
