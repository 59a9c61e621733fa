"""Has vLLM's rotary layers fill their tables on the host. All versions need it.

vLLM builds a model with the card as torch's default device. A card's sine and cosine fail for angles past about
196,608, and it computes float64 in float32.
"""

from collections.abc import Callable

import torch
from torch import nn

from vllm_gaudi.plugin.patches.patch import patch

_ROTARY = "vllm.model_executor.layers.rotary_embedding"


def _build_on_host(original: Callable[..., None], layer: nn.Module, *args: object, **kwargs: object) -> None:
    device = torch.get_default_device()
    if device.type != "hpu":
        original(layer, *args, **kwargs)
        return
    with torch.device("cpu"):
        original(layer, *args, **kwargs)
    layer.to(device)


base_tables = patch(f"{_ROTARY}.base:RotaryEmbeddingBase.__init__")(_build_on_host)
long_tables = patch(f"{_ROTARY}.phi3_long_rope_scaled_rope:Phi3LongRoPEScaledRotaryEmbedding.__init__")(_build_on_host)
