"""Has the one rotary layer whose table is complex from the start keep angles; see `adopt.complex_rotary`."""

import inspect

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from vllm_gaudi.plugin.adopt.complex_rotary import turned_by_angles
from vllm_gaudi.plugin.patches.patch import Original, patch

_LAYER = "vllm.model_executor.layers.rotary_embedding.llama4_vision_rope:Llama4VisionRotaryEmbedding"


@patch(f"{_LAYER}._compute_cos_sin_cache")
def compute_table(original: Original, layer: RotaryEmbeddingBase) -> Tensor:
    return original(layer).angle().squeeze(1)


@patch(f"{_LAYER}.__init__")
def create(original: Original, layer: RotaryEmbeddingBase, *args: object, **kwargs: object) -> None:
    given = inspect.signature(original).bind(layer, *args, **kwargs).arguments
    original(**{**given, "dtype": torch.float32})


@patch(f"{_LAYER}.forward_native")
def forward(original: Original, layer: RotaryEmbeddingBase, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    return turned_by_angles(query, key, layer.cos_sin_cache)
