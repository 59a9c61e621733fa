"""Ends no chunk within an image, if the model attends both ways there.

In both versions --disable-chunked-mm-input still cuts some images, such as one that is in the encoder cache. Its first
tokens would then not see the rest, and the answer would be wrong in silence.
"""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.request import Request

from vllm_gaudi.plugin.scheduler.rule import Rule


class WholeImages(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.model_config.is_mm_prefix_lm

    @override
    def _try_schedule_encoder_inputs(self, request: Request, start: int, length: int, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        length = _short_of_a_cut(request, start, length)
        return super()._try_schedule_encoder_inputs(request, start, length, *args, **kwargs)


def _short_of_a_cut(request: Request, start: int, length: int) -> int:
    end = start + length
    for place in (feature.mm_position for feature in request.mm_features):
        if place.offset < end < place.offset + place.length:
            for first, last in place.extract_embeds_range():
                if first < end <= last:
                    return max(first - start, 0)
    return length
