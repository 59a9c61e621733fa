"""Defines parameters that hold nothing.

A model's loader finds them by the checkpoint's names, and hands them its tensors.
"""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from vllm_gaudi.weights.formats import PLAIN, Format


def add_load_target(layer: nn.Module, name: str, receive: Callable[..., object], **attributes: object) -> None:
    target = nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
    vars(target).update(attributes, weight_loader=receive)
    layer.register_parameter(name, target)


def add_fillable_load_target(layer: nn.Module, name: str, receive: Callable[..., object]) -> None:
    """Adds the target of a scale that a loader may fill with one number for all experts, if it has room for several."""
    add_load_target(layer, name, receive)
    getattr(layer, name).data = torch.full((2,), torch.nan, dtype=torch.float32)


def filled_with(layer: nn.Module, name: str) -> torch.Tensor | None:
    values = getattr(layer, name).data.cpu()
    return values[0] if len(values) and not values[0].isnan() else None


def remove_load_targets(layer: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        delattr(layer, name)


def tensor_names(layout: Format) -> list[str]:
    """Gives all that a checkpoint may hold for a matrix."""
    return list(dict.fromkeys((PLAIN.name, *(stored.name for stored in layout.needed), *layout.unused)))
