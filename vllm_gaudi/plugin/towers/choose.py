"""Tells what kind of tower a model has from what its processor makes of three images."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image
from vllm.config.multimodal import ImageDummyOptions
from vllm.inputs import MultiModalInput
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal.parse import ImageProcessorItems
from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs, TimingContext

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.towers.padded import PaddedTower
from vllm_gaudi.plugin.towers.pooled import PooledTower
from vllm_gaudi.plugin.towers.tiled import TiledTower
from vllm_gaudi.plugin.towers.whole import Sample, WholeTower

_SMALL = 256  # pixels wide
_HEIGHTS = (1 / 4, 2 / 3)  # over the width


def choose_tower(
    model: SupportsMultiModal, prompts: Sequence[MultiModalInput], most_tokens: int, device: Device
) -> WholeTower:
    """`most_tokens` are those of the largest image."""
    samples = list(map(Sample.of, prompts))
    if TiledTower.fits(samples):
        return TiledTower(model, samples, device)
    if device.compiles_per_shape and PooledTower.fits(model, samples[0]):
        return PooledTower(model, samples, device, most_tokens)
    if device.compiles_per_shape and PaddedTower.fits(model, samples[0]):
        return PaddedTower(model, samples, device, most_tokens)
    return WholeTower(model, samples, device)


def made_up_prompts(processor: BaseMultiModalProcessor) -> list[MultiModalInput]:
    """Each has one image, of another form. The last has the largest."""
    model_config = processor.info.ctx.model_config
    one_image = ImageDummyOptions(count=1, width=None, height=None)
    options = type(model_config.multimodal_config.limit_per_prompt)(image=one_image)
    largest = vllm_version.made_up_prompt(processor)(model_config.max_model_len, {"image": 1}, options)
    width = min(_SMALL, *largest.mm_data_items.get_items("image", ImageProcessorItems).get_image_size(0))

    def with_height(share: float) -> ProcessorInputs:
        """If vLLM were asked for this size, it might choose another that gives the most tokens."""
        image = Image.new("RGB", (width, max(int(width * share), 1)), "red")
        return replace(largest, mm_data_items=processor.info.parse_mm_data({"image": [image]}))

    prompts = (*map(with_height, _HEIGHTS), largest)
    return [processor.apply(prompt, TimingContext(enabled=False)) for prompt in prompts]
