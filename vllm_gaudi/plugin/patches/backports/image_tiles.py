"""Gives each image of Idefics3 and SmolVLM its own tiles.

In its own class, vLLM counts none for an image that is not cut. In transformers' code, it gives those of all images to
the first. Either way the tower is left without pixels.
"""

from collections.abc import Callable, Mapping
from typing import Any

from vllm_gaudi.plugin.patches.late import TRANSFORMERS_CODE, when_a_processor_is_made
from vllm_gaudi.plugin.patches.patch import Original, patch

_OWN_CLASS = "vllm.model_executor.models.idefics3"


def _at_least_one(original: Callable[..., int], *args: object, **kwargs: object) -> int:
    return max(original(*args, **kwargs), 1)


def _along_the_tiles(original: Original, processor: object, inputs: Mapping[str, Any], *args: object) -> object:
    from vllm.multimodal.inputs import MultiModalFieldConfig

    fields = original(processor, inputs, *args)
    tiles = inputs.get("num_image_patches")
    if tiles is None:
        return fields
    total = int(tiles.sum())
    for name, value in inputs.items():
        if total > 1 and name.startswith("pixel") and getattr(value, "shape", ())[:2] == (1, total):
            fields[name] = MultiModalFieldConfig.flat_from_sizes("image", tiles, dim=1)
    return fields


tiles_of_each_image = when_a_processor_is_made(
    patch(f"{_OWN_CLASS}:Idefics3ProcessingInfo.get_num_patches", if_imported=True)(_at_least_one),
    patch(f"{TRANSFORMERS_CODE}:MultiModalProcessor._get_mm_fields_config", if_imported=True)(_along_the_tiles),
)
