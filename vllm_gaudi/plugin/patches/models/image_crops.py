"""Gives each image its own crops, where transformers' code keeps those apart from the whole views.

Both versions share out every input as they do `pixel_values`. So an image of DeepSeek-OCR 2 that is cut into crops gets
one of them, or another image's, and the tower's error ends the engine.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_gaudi.plugin.patches.late import TRANSFORMERS_CODE, when_a_processor_is_made
from vllm_gaudi.plugin.patches.patch import Original, patch

_VIEWS = "num_image_patches"  # vLLM's count of each image's rows in `pixel_values`
_TOKENS = "num_image_tokens"


def _share_out(original: Original, processor: object, inputs: Mapping[str, Any], *args: object) -> object:
    from vllm.multimodal.inputs import MultiModalFieldConfig

    fields = original(processor, inputs, *args)
    for name, value in inputs.items():
        if _holds_crops(name, value) and _VIEWS in inputs:
            fields[name] = MultiModalFieldConfig.flat_from_sizes("image", rows_of_each_image(name, inputs))
    return fields


def rows_of_each_image(name: str, inputs: Mapping[str, Any]) -> Tensor:
    """The processor's own counts go first, since vLLM's may add up by chance."""
    own = [count for other, count in inputs.items() if other.startswith("num_") and other not in (_VIEWS, _TOKENS)]
    for count in map(torch.as_tensor, (*own, inputs[_VIEWS])):
        if count.shape == inputs[_VIEWS].shape and count.sum() == len(inputs[name]):
            return count
    raise ValueError(f"The processor does not say which rows of {name} belong to which image.")


def _embed(original: Original, model: object, **inputs: Any) -> object:
    """An image has empty crops where only another of its prompt is cut. By itself it would have none."""
    kept = {name: value for name, value in inputs.items() if not _holds_crops(name, value) or len(value)}
    return original(model, **kept)


def _holds_crops(name: str, value: object) -> bool:
    return name.startswith("pixel_values_") and isinstance(value, Tensor)


crops_of_each_image = when_a_processor_is_made(
    patch(f"{TRANSFORMERS_CODE}:MultiModalProcessor._get_mm_fields_config", if_imported=True)(_share_out),
    patch(f"{TRANSFORMERS_CODE}:MultiModalMixin.embed_multimodal", if_imported=True)(_embed),
)
