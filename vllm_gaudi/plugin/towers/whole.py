"""Defines a tower that takes each image whole, at the size that the processor gave it."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.inputs import MultiModalInput
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal.inputs import BatchedTensorInputs, MultiModalKwargsItem, PlaceholderRange
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.features.images.tower import TowerLaunch
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.platform.images import TEXT_ALONE
from vllm_gaudi.step.shapes import Recipe


class Sample(NamedTuple):
    """It is a made-up image, as the processor leaves it."""

    data: MultiModalKwargsItem  # vLLM's MultiModalKwargsItem
    tokens: int

    @classmethod
    def of(cls, prompt: MultiModalInput) -> "Sample":
        """`prompt` has one image."""
        (data,) = prompt["mm_kwargs"]["image"]
        (place,) = prompt["mm_placeholders"]["image"]
        return cls(present(data), place.get_num_embeds())


class WholeTower:
    pads = False  # whether padding may follow an image's embeddings

    def __init__(self, model: SupportsMultiModal, samples: Sequence[Sample], device: Device) -> None:
        """`samples` are of different forms, and the last is the largest."""
        self._model = model
        self._samples = samples
        self._device = device

    @property
    def has_known_sizes(self) -> bool:
        """A tower has known sizes if all its samples run at the same one."""
        return len({launch.recipe for sample in self._samples for launch in self.cut(*sample)}) == 1

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        yield TowerLaunch(partial(self._embed, data), tokens, Recipe("image tower", (tokens, *sizes_of(data))))

    def samples(self) -> list[TowerLaunch]:
        firsts = (next(self.cut(*sample)) for sample in self._samples)
        return list({launch.recipe: launch for launch in firsts}.values())

    def embed_sample(self) -> Tensor:
        """Gives the embeddings of the smallest sample."""
        launch = self.samples()[0]
        embeddings = launch.run()
        is_whole = len(embeddings) == launch.tokens or (self.pads and len(embeddings) > launch.tokens)
        refuse_any({f"a tower whose embeddings are not one a token {TEXT_ALONE}": not is_whole})
        return embeddings

    def _embed(self, data: MultiModalKwargsItem) -> Tensor:
        with _memory_of(self._device):
            (embeddings,) = self._model.embed_multimodal(**as_batch(data, self._device.type))
        return embeddings


def as_batch(data: MultiModalKwargsItem, device: str) -> BatchedTensorInputs:
    ((_, _, inputs),) = group_and_batch_mm_kwargs([("image", data)], device=device)
    return inputs


def positions_of(place: PlaceholderRange) -> np.ndarray:
    """Gives those of a prompt's tokens that an image's embeddings replace. Marks may lie between them."""
    offsets = np.arange(place.length) if place.is_embed is None else np.flatnonzero(place.is_embed.numpy())
    return place.offset + offsets


def sizes_of(data: MultiModalKwargsItem) -> tuple[int, ...]:
    return tuple(size for name in sorted(data) for size in getattr(data[name].data, "shape", ()))


@contextlib.contextmanager
def _memory_of(device: Device) -> Iterator[None]:
    """A tower may ask torch for the free memory, which torch knows only of a GPU."""
    of_torch = torch.accelerator.get_memory_info
    torch.accelerator.get_memory_info = device.memory  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.accelerator.get_memory_info = of_torch
