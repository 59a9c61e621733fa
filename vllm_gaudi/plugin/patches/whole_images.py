"""Ends no chunk within an image, if the model attends both ways there.

Target: `Scheduler._try_schedule_encoder_inputs`.
Reason: --disable-chunked-mm-input still cuts an image that is in the encoder cache, or at whose start a chunk begins.
    Its first tokens would then not see the rest, and the answer would be wrong in silence.
Versions: 0.26.0, 0.35.0.
Remove when: that flag holds for every image.
"""

import functools
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


def apply() -> None:
    original = vars(Scheduler)["_try_schedule_encoder_inputs"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def schedule_images(self: Any, request: Any, start: int, length: int, *args: Any, **kwargs: Any) -> Any:
        if self.vllm_config.model_config.is_mm_prefix_lm:
            length = _short_of_a_cut(request, start, length)
        return original(self, request, start, length, *args, **kwargs)

    schedule_images.gaudi_patch = True  # type: ignore[attr-defined]
    Scheduler._try_schedule_encoder_inputs = schedule_images


def _short_of_a_cut(request: Any, start: int, length: int) -> int:
    end = start + length
    for place in (feature.mm_position for feature in request.mm_features):
        if place.offset < end < place.offset + place.length:
            for first, last in place.extract_embeds_range():
                if first < end <= last:
                    return max(first - start, 0)
    return length
