"""Defines the config class for AutoRound, whose checkpoints are packed as GPTQ's or AWQ's are."""

from torch import nn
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
        schemes = {self.get_layer_config(linear, module) for module in self.modules_in(layer, name)}
        layouts = {self._format(bits, group, symmetric) for bits, group, symmetric in schemes if bits < _PLAIN_BITS}
        if len(layouts) > 1:
            raise unserved(f"AutoRound's different schemes for the matrices of {name}, which run as one")
        return layouts.pop() if layouts else None

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, VocabParallelEmbedding):
            own = (self.extra_config or {}).get(prefix.rpartition(".")[2], {})
            if own.get("bits", _PLAIN_BITS) < _PLAIN_BITS:
                raise unserved(f"a quantized embedding or output head ({prefix})")
        return super().get_quant_method(layer, prefix)

    def _format(self, bits: int, group_size: object, symmetric: bool) -> Format:
        assert isinstance(group_size, int)
        group = group_size if group_size > 0 else formats.ALL
        if self.packing_format == "auto_round:auto_awq" and bits == 4:
            return formats.awq(group)
        if self.packing_format == "auto_round:auto_gptq" and bits in (4, 8):
            return formats.gptq(bits, group, symmetric, reordered=False, version=1)
        raise unserved(f"{bits} bits in the packing {self.packing_format}")
