"""Keeps image embeddings in one tensor of fixed size, so that no graph depends on an image's size."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.images.tower import Image, Tower, TowerLaunch
from vllm_gaudi.step.types import ExtraLaunch


class ImagePool:
    """It holds an image from the first step that needs it until the scheduler drops it. Slot 0 takes the padding."""

    def __init__(self, tower: Tower, tokens: int, width: int, dtype: torch.dtype, device: Device) -> None:
        self.tower = tower
        self.embeddings = torch.zeros(1 + tokens, width, dtype=dtype, device=device.type)
        self.slots_by_key: dict[str, np.ndarray] = {}
        self._device = device
        self._free = np.arange(1, 1 + tokens)

    def drop(self, keys: Iterable[str]) -> None:
        if freed := [self.slots_by_key.pop(key) for key in keys if key in self.slots_by_key]:
            self._free = np.concatenate((self._free, *freed))

    def reserve(self, image: Image) -> list[ExtraLaunch]:
        """Gives an image slots, unless it has some. The encodings must run before those are read."""
        if image.key in self.slots_by_key:
            return []
        tokens = len(image.positions)
        assert tokens <= len(self._free), "the scheduler has overfilled the encoder cache"
        slots, self._free = np.split(self._free, [tokens])
        self.slots_by_key[image.key] = slots.copy()
        encodings = []
        for launch in self.tower.cut(image.data, tokens):
            own, slots = np.split(slots, [launch.tokens])
            encodings.append(self._encoding(launch, own))
        return encodings

    def rehearsals(self) -> list[ExtraLaunch]:
        """Gives an encoding of each size that is known beforehand. Nothing is kept of them."""
        return [self._encoding(launch, self._free[:0]) for launch in self.tower.samples()]

    def _encoding(self, launch: TowerLaunch, slots: np.ndarray) -> ExtraLaunch:
        return ExtraLaunch(partial(self._encode, launch, slots), launch.recipe)

    def _encode(self, launch: TowerLaunch, slots: np.ndarray) -> None:
        embeddings = launch.run().to(self.embeddings.dtype)
        padded = np.pad(slots, (0, len(embeddings) - len(slots)))
        self.embeddings.index_copy_(0, self._device.upload(padded), embeddings)

    def read(self, slots: Tensor) -> Tensor:
        """Gives the embeddings in these slots. It is traced."""
        return self.embeddings.index_select(0, slots)
