"""Reads the scales that a checkpoint has for one layer's FP8 cache."""

from functools import partial

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.models.utils import extract_layer_index

from vllm_gaudi.errors import UNQUANTIZED_CACHE, StartupError
from vllm_gaudi.plugin.quantization.load_targets import add_load_target, remove_load_targets
from vllm_gaudi.weights.share import Span

_NAMES = ("k_scale", "v_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point", "q_zero_point")
_ADVICE = f"Quantize the model again. {UNQUANTIZED_CACHE}"


class CacheScales(BaseKVCacheMethod):
    def __init__(self, quant_config: QuantizationConfig, promised: bool) -> None:
        """`promised` is whether the checkpoint's config says that it has them."""
        super().__init__(quant_config)
        self.promised = promised
        self.received: dict[str, Tensor] = {}

    def create_weights(self, layer: nn.Module) -> None:
        for name in _NAMES:
            add_load_target(layer, name, partial(self._receive, name))

    def _receive(self, name: str, param: nn.Parameter | None, loaded_weight: Tensor) -> None:
        self.received[name] = loaded_weight.cpu().flatten().to(torch.float32, copy=True)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        remove_load_targets(layer, _NAMES)

    def take(self, layer: Attention) -> tuple[Tensor, Tensor] | None:
        """Gives the scales of keys and of values, for each of this rank's key heads or for all. Measured ones win."""
        measured = getattr(self.quant_config, "measured", None)
        if measured and (scales := measured.scales.get(extract_layer_index(layer.layer_name))):
            keys, values = (torch.tensor([scale], dtype=torch.float32) for scale in scales)
            return keys, values
        return self._of_checkpoint(layer)

    def _of_checkpoint(self, layer: Attention) -> tuple[Tensor, Tensor] | None:
        """Older ones have one scale for both."""
        if not (self.promised or self.received.keys() & {"k_scale", "v_scale"}):
            return None
        has_own_for_values = self.promised or "v_scale" in self.received
        return self._own(layer, "k_scale"), self._own(layer, "v_scale" if has_own_for_values else "k_scale")

    def _checked(self, layer: Attention, name: str) -> Tensor:
        scales = self.received.get(name)
        if scales is None:
            raise StartupError(f"The checkpoint lacks the {name} of {layer.layer_name}. {_ADVICE}")
        if not ((scales > 0) & scales.isfinite()).all():
            raise StartupError(f"The {name} of {layer.layer_name} is not finite and above 0. {_ADVICE}")
        return scales

    def _own(self, layer: Attention, name: str) -> Tensor:
        scales = self._checked(layer, name)
        heads = layer.num_kv_heads
        if len(scales) == 1:
            return scales.expand(heads)
        ranks = get_tensor_model_parallel_world_size()
        if len(scales) != heads * ranks and not (heads == 1 and ranks % len(scales) == 0):
            raise StartupError(f"{layer.layer_name} has {len(scales)} of {name}, not one for each key head. {_ADVICE}")
        return scales[Span.of_rank(heads, len(scales), get_tensor_model_parallel_rank(), ranks).entries(1)]


class LatentScales(CacheScales):
    """A latent is both key and value, and has the scale of the keys, as in vLLM. All heads share it."""

    def _of_checkpoint(self, layer: Attention) -> tuple[Tensor, Tensor] | None:
        if not (self.promised or "k_scale" in self.received):
            return None
        scale = self._checked(layer, "k_scale").amax(0, keepdim=True)
        return scale, scale
