"""Adds a tower for audio whose frames come with a mask, as Gemma 4's do. Its embeddings share the images' pool.

On a card each clip is padded to the longest, so there is one shape. No frame that the mask keeps sees the padding.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.multimodal.inputs import MultiModalKwargsItem

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.images.tower import Tower, TowerLaunch
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.platform.audio import AUDIO_FRAMES
from vllm_gaudi.step.shapes import Recipe

_MASK = "input_features_mask"


class WithAudio:
    def __init__(self, for_images: Tower, model: Any, most_tokens: int, device: Device) -> None:
        self._for_images = for_images
        self._tower = model.audio_tower
        self._project = model.embed_audio
        self._device = device
        self._recipe = Recipe("audio tower", (most_tokens,))
        self._most_tokens = most_tokens
        channels = self._tower.config.subsampling_conv_channels
        self._most_frames = most_tokens * 2 ** len(channels)  # each of those convolutions halves them
        self._width = channels[0]  # the tower takes it for that of a frame

    @property
    def has_known_sizes(self) -> bool:
        return self._for_images.has_known_sizes

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        if AUDIO_FRAMES not in data:
            yield from self._for_images.cut(data, tokens)
            return
        frames, is_real = (of_type(data[name].data, Tensor) for name in (AUDIO_FRAMES, _MASK))
        yield TowerLaunch(partial(self._embed, frames[is_real]), tokens, self._recipe)

    def samples(self) -> list[TowerLaunch]:
        longest = partial(self._embed, torch.zeros(self._most_frames, self._width, device="cpu"))
        return [*self._for_images.samples(), TowerLaunch(longest, self._most_tokens, self._recipe)]

    def _embed(self, frames: Tensor) -> Tensor:
        length = self._most_frames if self._device.compiles_per_shape else len(frames)
        is_real = torch.arange(length, device="cpu") < len(frames)
        padded = F.pad(frames, (0, 0, 0, length - len(frames))).to(self._tower.dtype)
        states = self._tower(*(each[None].to(self._device.type, non_blocking=True) for each in (padded, is_real)))[0]
        return self._project(inputs_embeds=states)[0]
