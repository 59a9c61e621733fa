"""Defines a tower that takes a video as so many images. In the Qwen-VL line, no frame attends to another."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from vllm.multimodal.inputs import MultiModalKwargsItem

from vllm_gaudi.features.images.tower import Tower, TowerLaunch
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.platform.images import VIDEO_GRID


class FramedTower:
    def __init__(self, for_images: Tower) -> None:
        self._for_images = for_images

    @property
    def has_known_sizes(self) -> bool:
        return self._for_images.has_known_sizes

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        images = list(_frames(data)) if VIDEO_GRID in data else [data]
        for image in images:
            yield from self._for_images.cut(image, tokens // len(images))

    def samples(self) -> list[TowerLaunch]:
        return self._for_images.samples()


def _frames(video: MultiModalKwargsItem) -> Iterator[MultiModalKwargsItem]:
    pixels = video["pixel_values_videos"]
    frames, height, width = of_type(video[VIDEO_GRID].data, Tensor).tolist()
    grid = replace(video[VIDEO_GRID], data=torch.tensor([1, height, width]))
    for own in of_type(pixels.data, Tensor).chunk(frames):
        yield MultiModalKwargsItem({"pixel_values": replace(pixels, data=own), "image_grid_thw": grid})
