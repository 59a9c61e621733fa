"""Turns the rotary layers of transformers' own code into look-ups in tables that the host has filled.

They would take the sine and cosine of each position's angles in every step, which a card gets wrong for large ones.
"""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import StartupError

LARGEST_ANGLE = 1 << 17  # up to here a card's sine and cosine are known to be right
_FORMS = (["x", "position_ids"], ["x", "position_ids", "layer_type"])
_CHANGING = ("dynamic", "longrope")  # their frequencies depend on the positions in a step


def tabulate_rotaries(model: nn.Module, model_config: Any, device: Device) -> None:
    """Of the text model. A tower's positions are small."""
    length = model_config.max_model_len
    text_config = model_config.hf_text_config
    for layer in list(model.modules()):
        is_rotary = any(name.endswith("inv_freq") for name, _ in layer.named_buffers(recurse=False))
        if not is_rotary or type(getattr(layer, "config", text_config)) is not type(text_config):
            continue
        if _can_tabulate(layer):
            _tabulate(layer, length, model_config.dtype, device)
        elif length > LARGEST_ANGLE:
            raise StartupError(
                f"{type(layer).__name__} computes its angles on the card, which is known to get them right only up to "
                f"{LARGEST_ANGLE} positions. Lower --max-model-len to that."
            )


def _can_tabulate(layer: Any) -> bool:
    """Its frequencies are fixed, and it can be built again from its config."""
    if not (hasattr(layer, "config") and hasattr(layer, "rope_type")):
        return False
    is_fixed = not any(rope_type in _CHANGING for rope_type in _rope_types(layer).values())
    was_rescaled = "longrope" in str(getattr(layer.config, "rope_parameters", ""))  # vLLM may have fixed its factors
    return is_fixed and not was_rescaled and list(inspect.signature(layer.forward).parameters) in _FORMS


def _rope_types(layer: Any) -> dict[str | None, str]:
    """By layer type, which is None where all layers turn alike."""
    return layer.rope_type if isinstance(layer.rope_type, dict) else {None: layer.rope_type}


def _tabulate(layer: Any, length: int, dtype: torch.dtype, device: Device) -> None:
    with torch.device("meta" if device.type == "meta" else "cpu"):
        twin = type(layer)(layer.config)  # the layer's own frequencies were computed on the card
        inputs = (torch.empty(0, dtype=dtype), torch.arange(length)[None])
        for layer_type in _rope_types(layer):
            tables = twin(*inputs) if layer_type is None else twin(*inputs, layer_type)
            if isinstance(tables, Tensor):
                raise StartupError(
                    f"{type(layer).__name__} computes with complex numbers, which a card lacks. "
                    "Leave --model-impl transformers out, if vLLM has a class for this model."
                )
            for name, table in zip(("cos", "sin"), tables, strict=True):
                layer.register_buffer(f"{name}_of_{layer_type}", table[0].to(device.type), persistent=False)
    layer.forward = MethodType(_look_up, layer)


def _look_up(layer: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, Tensor]:
    def rows_of(name: str) -> Tensor:
        return nn.functional.embedding(position_ids, getattr(layer, f"{name}_of_{layer_type}"))

    return rows_of("cos"), rows_of("sin")
