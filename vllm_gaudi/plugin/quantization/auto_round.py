"""Defines the config class for AutoRound, whose checkpoints are packed as GPTQ's or AWQ's are."""

from dataclasses import replace

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_gaudi.plugin.quantization.names import unserved
from vllm_gaudi.plugin.quantization.served import Served, StoredConfig
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.formats import Format

_PLAIN_BITS = 16


class AutoRound(Served, INCConfig):
    def read_further(self, config: StoredConfig) -> None:
        if self.data_type != "int":
            raise unserved(f"AutoRound's data type {self.data_type}")
        self._format(self.weight_bits, self.group_size, self.sym)

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        """One layer may hold several of the checkpoint's modules. Unquantized ones fit any format."""
        linear = nn.Linear(1, 1, device="meta")  # what each is to the checkpoint
        modules = self.modules_in(layer, name)
        if isinstance(layer, RoutedExperts):  # each look-up is slow. An expert of another scheme fails as it loads.
            modules = modules[: len(modules) // layer.global_num_experts]
        schemes = {self.get_layer_config(linear, module) for module in modules}
        layouts = {self._format(bits, group, symmetric) for bits, group, symmetric in schemes if bits < _PLAIN_BITS}
        if len(layouts) > 1:
            raise unserved(f"AutoRound's different schemes for the matrices of {name}, which run as one")
        return layouts.pop() if layouts else None

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, VocabParallelEmbedding):
            own_name = prefix.rpartition(".")[2]
            schemes = (scheme for key, scheme in (self.extra_config or {}).items() if key.endswith(own_name))
            if own_name and any(scheme.get("bits", _PLAIN_BITS) < _PLAIN_BITS for scheme in schemes):
                raise unserved(f"a quantized embedding or output head ({prefix})")
        return super().get_quant_method(layer, prefix)

    def _format(self, bits: int, group_size: object, symmetric: bool) -> Format:
        assert isinstance(group_size, int)
        group = formats.group_of(group_size)
        if self.packing_format == "auto_round:auto_awq" and bits == 4:
            return formats.awq(group)
        if self.packing_format == "auto_round:auto_gptq" and bits in (4, 8):
            layout = formats.gptq(bits, group, symmetric, reordered=False, version=1)
            return replace(layout, optional_groups=None)  # it never has a g_idx, so no matrix must wait for one
        raise unserved(f"{bits} bits in the packing {self.packing_format}")
