"""Defines what our configs add to vLLM's. Those still parse the checkpoint's config, and match layers by name."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from typing_extensions import Self
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from vllm_gaudi.config.inc import IncConfig
from vllm_gaudi.config.inc_measurements import Measured
from vllm_gaudi.plugin.quantization.cache_scales import CacheScales
from vllm_gaudi.plugin.quantization.experts import QuantizedExperts, projection_names
from vllm_gaudi.plugin.quantization.linear import QuantizedLinear
from vllm_gaudi.plugin.quantization.names import IS_LEFT_OUT, unserved
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.packing import Packing

StoredConfig = dict[str, Any]  # as the checkpoint has it


@dataclass(frozen=True)
class Loading:
    linear: Packing
    experts: Packing
    dummy: bool  # there is no checkpoint


class Served(QuantizationConfig):
    """Goes before one of vLLM's config classes."""

    loading: Loading  # set by the worker, before it builds the model
    inc: IncConfig | None = None  # that of QUANT_CONFIG
    measured: Measured | None = None  # if it has scales for an FP8 cache

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def from_config(cls, config: StoredConfig) -> Self:
        try:
            parsed = cast(Self, super().from_config(cls.for_vllms_parser(config)))  # type: ignore[safe-super]
        except (ValueError, KeyError, TypeError, AssertionError, NotImplementedError, DeprecationWarning) as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise unserved(
                f"this checkpoint's {config.get('quant_method', 'quantization')} config ({reason})"
            ) from error
        parsed.read_further(config)
        return parsed

    @staticmethod
    def for_vllms_parser(config: StoredConfig) -> StoredConfig:
        """Gives the config without what we serve and vLLM's class refuses."""
        return config

    def read_further(self, config: StoredConfig) -> None:
        """Refuses what is not served, before any worker starts, and keeps what vLLM's class drops."""

    def maybe_update_config(self, *args: object, **kwargs: object) -> None:
        """vLLM would read ahead for which layers are quantized. We see that as they load."""

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        """Gives the format of a linear layer or of experts, or None if the config says that they are not quantized."""
        raise NotImplementedError

    def modules_in(self, layer: nn.Module, name: str) -> list[str]:
        """Gives the names of the checkpoint's modules that one of vLLM's layers holds."""
        if isinstance(layer, RoutedExperts):
            experts = range(layer.global_num_experts)
            return [f"{name}.{expert}.{each}" for expert in experts for each in projection_names(layer)]
        own_name = name.rpartition(".")[2]
        return [name.removesuffix(own_name) + each for each in self.packed_modules_mapping.get(own_name, [own_name])]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        loading = self.loading
        if isinstance(layer, Attention):
            return CacheScales(self, promised=bool(getattr(self, "kv_cache_scheme", None)) and not loading.dummy)
        if isinstance(layer, LinearBase):
            layout = None if IS_LEFT_OUT.get() else self.format_of(layer, prefix)
            return QuantizedLinear(layout, loading.linear, loading.dummy) if layout else UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts):
            layout = self.format_of(layer, prefix)
            return QuantizedExperts(layer.moe_config, layout, loading.experts, loading.dummy) if layout else None
        return None
