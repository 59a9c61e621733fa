"""Defines a tower that averages squares of patches by their positions, as Gemma 4's does.

Each image is padded to the most patches. What follows from its size is worked out on the host: which patches are
padding, and which token each belongs to. The model's own code would read that back from the device.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.multimodal.inputs import MultiModalKwargsItem

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.images.tower import TowerLaunch
from vllm_gaudi.ops.bounds import lowest_score
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.towers.whole import Sample, WholeTower
from vllm_gaudi.step.shapes import Recipe

_INPUTS = ("pixel_values", "pixel_position_ids")


class PooledTower(WholeTower):
    has_known_sizes = True
    pads = True

    def __init__(self, model: Any, samples: Sequence[Sample], device: Device, most_tokens: int) -> None:
        super().__init__(model, samples, device)
        self._tower = model.vision_tower
        self._project = model.embed_vision
        self._embed_patches = getattr(model, "_embed_patches", self._tower.patch_embedder)  # 0.36.0 also scales pixels
        self._dtype = model.model_dtype
        self._side = self._tower.config.pooling_kernel_size
        self._tokens = max(most_tokens, *(len(sample.data[_INPUTS[0]].data) // self._side**2 for sample in samples))

    @staticmethod
    def fits(model: Any, sample: Sample) -> bool:
        parts = dict(getattr(model, "vision_tower", model).named_children())
        has_parts = parts.keys() == {"patch_embedder", "encoder", "pooler"} and hasattr(model, "embed_vision")
        return has_parts and sample.data.keys() >= set(_INPUTS)

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        yield TowerLaunch(partial(self._embed, data), tokens, Recipe("pooled tower", (self._tokens,)))

    def _embed(self, data: MultiModalKwargsItem) -> Tensor:
        pixels, positions = (of_type(data[name].data, Tensor) for name in _INPUTS)
        missing = (0, 0, 0, self._tokens * self._side**2 - len(pixels))
        pixels = F.pad(pixels, missing)
        positions = F.pad(positions, missing, value=-1)
        is_padding = (positions == -1).all(-1)
        hidden = torch.zeros(len(pixels), dtype=self._dtype).masked_fill(is_padding, lowest_score(self._dtype))
        pixels, on_device, padding, mask, shares = (
            each[None].to(self._device.type, non_blocking=True)
            for each in (pixels, positions, is_padding, hidden[None, None], self._shares(positions, is_padding))
        )

        tower = self._tower
        patches = self._embed_patches(pixels, on_device, padding).to(self._dtype)
        # Its rotary tables are made on the host, so it gets the positions there.
        states = tower.encoder(inputs_embeds=patches, attention_mask=mask, pixel_position_ids=positions[None])[0]
        pooled = (shares @ states.masked_fill(padding[..., None], 0).float()).to(self._dtype)
        pooled = pooled.float() * tower.pooler.root_hidden_size
        if getattr(tower.config, "standardize", False):
            pooled = (pooled - tower.std_bias) * tower.std_scale
        return self._project(inputs_embeds=pooled.to(self._dtype))[0]

    def _shares(self, positions: Tensor, is_padding: Tensor) -> Tensor:
        """Gives each patch's share of each token, as [tokens, patches]. Tokens go row by row."""
        columns, rows = (positions.clamp(min=0) // self._side).unbind(1)
        owners = rows * (columns.max() + 1) + columns
        return ((owners == torch.arange(self._tokens)[:, None]) & ~is_padding).float() / self._side**2
