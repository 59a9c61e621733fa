"""Tells what kind of tower a model has from what its processor makes of two images."""

from typing import Any

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.towers.padded import PaddedTower
from vllm_gaudi.plugin.towers.tiled import TiledTower
from vllm_gaudi.plugin.towers.whole import Sample, WholeTower

_SMALL_AND_WIDE = (256, 64)


def choose_tower(model: Any, processor: Any, most_tokens: int, device: Device) -> WholeTower:
    """`most_tokens` are those of the largest image."""
    samples = _samples(processor)
    if TiledTower.fits(samples):
        return TiledTower(model, samples, device)
    if device.compiles_per_shape and PaddedTower.fits(model, samples[0]):
        return PaddedTower(model, samples, device, most_tokens)
    return WholeTower(model, samples, device)


def _samples(processor: Any) -> list[Sample]:
    one = {"image": 1}
    makes_up = processor.dummy_inputs
    model_config = processor.info.ctx.model_config
    no_options = type(model_config.multimodal_config.limit_per_prompt)()
    (largest,) = makes_up.get_dummy_mm_data(model_config.max_model_len, one, no_options)["image"]
    samples = []
    for image in (largest.resize(_SMALL_AND_WIDE), largest):
        inputs = processor(makes_up.get_dummy_text(one), processor.info.parse_mm_data({"image": [image]}))
        samples.append(Sample(inputs["mm_kwargs"]["image"][0], inputs["mm_placeholders"]["image"][0].get_num_embeds()))
    return samples
