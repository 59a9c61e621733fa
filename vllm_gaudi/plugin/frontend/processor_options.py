"""Says which options a request may give a model's processor. None can give a tower a size that was not warmed up."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool, ValidationError

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.platform.images import VIDEO_GRID

NAME = "mm_processor_kwargs"


class _Options(BaseModel, extra="forbid", strict=True):
    max_pixels: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    min_pixels: Annotated[int, Field(gt=0, le=limits.MAX_ENLARGED_PIXELS)] | None = None
    do_image_splitting: StrictBool | None = None
    do_pan_and_scan: StrictBool | None = None


def check_options(options: object) -> None:
    try:
        _Options.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))[:100]}: {first['msg']}"
        raise refusal(NAME, f"takes only {', '.join(_Options.model_fields)} ({problem})") from None


def require_warm_sizes(inputs: Mapping[str, Any], most_tokens: int) -> None:
    """`inputs` are the processor's. `most_tokens` are those of the largest image that the server itself allows."""
    for modality in inputs["mm_placeholders"].keys() - {"audio"}:
        for place, item in zip(inputs["mm_placeholders"][modality], inputs["mm_kwargs"][modality], strict=True):
            frames = int(item[VIDEO_GRID].data[0]) if VIDEO_GRID in item else 1
            if (tokens := place.get_num_embeds() // frames) > most_tokens:
                problem = f"has {tokens} tokens in one picture, and this server takes {most_tokens}. Lower max_pixels"
                raise refusal(modality, problem)
