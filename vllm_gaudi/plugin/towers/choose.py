"""Tells what kind of tower a model has from what its processor makes of three images."""

from typing import Any

from vllm.config.multimodal import ImageDummyOptions
from vllm.multimodal.processing import TimingContext

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.compat import installed
from vllm_gaudi.plugin.towers.padded import PaddedTower
from vllm_gaudi.plugin.towers.tiled import TiledTower
from vllm_gaudi.plugin.towers.whole import Sample, WholeTower

_SMALL = 256  # pixels wide
_HEIGHTS = (1 / 4, 2 / 3)  # over the width


def choose_tower(model: Any, processor: Any, most_tokens: int, device: Device) -> WholeTower:
    """`most_tokens` are those of the largest image."""
    samples = _samples(processor)
    if TiledTower.fits(samples):
        return TiledTower(model, samples, device)
    if device.compiles_per_shape and PaddedTower.fits(model, samples[0]):
        return PaddedTower(model, samples, device, most_tokens)
    return WholeTower(model, samples, device)


def _samples(processor: Any) -> list[Sample]:
    model_config = processor.info.ctx.model_config

    def make_up(**size: int) -> Any:
        options = type(model_config.multimodal_config.limit_per_prompt)(image=ImageDummyOptions(count=1, **size))
        return installed.made_up_prompt(processor)(model_config.max_model_len, {"image": 1}, options)

    largest = make_up()
    width = min(_SMALL, *largest.mm_data_items["image"].get_image_size(0))
    samples = []
    for prompt in (*(make_up(width=width, height=max(int(width * share), 1)) for share in _HEIGHTS), largest):
        inputs = processor.apply(prompt, TimingContext(enabled=False))
        samples.append(Sample(inputs["mm_kwargs"]["image"][0], inputs["mm_placeholders"]["image"][0].get_num_embeds()))
    return samples
