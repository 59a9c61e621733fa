"""Defines the config class for compressed-tensors, whose checkpoints give each group of layers a scheme of its own."""

import copy
from typing import Any

from compressed_tensors.quantization import QuantizationArgs
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_gaudi.plugin.quantization.experts import projection_names
from vllm_gaudi.plugin.quantization.names import unserved
from vllm_gaudi.plugin.quantization.served import Served, StoredConfig
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.formats import Cover, Format

_REORDERED = ("group", "dynamic", "true")
_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")


class CompressedTensors(Served, CompressedTensorsConfig):
    @staticmethod
    def for_vllms_parser(config: StoredConfig) -> StoredConfig:
        """The library that comes with vLLM 0.36.0 would refuse activation order."""
        plain = copy.deepcopy(config)
        for group in _reordered_groups(plain):
            group["weights"]["actorder"] = None
        return plain

    def read_further(self, config: StoredConfig) -> None:
        if config.get("transform_config"):
            raise unserved("compressed-tensors checkpoints with transforms, such as Hadamard rotations")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise unserved("compressed-tensors checkpoints with sparse weights")
        for group in _reordered_groups(config):
            for target in group["targets"]:
                self.target_scheme_map[target]["reordered"] = True
        for scheme in self.target_scheme_map.values():
            self._format(scheme)

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        if not isinstance(layer, RoutedExperts):
            return self._format(self.get_scheme_dict(layer, name))
        linear = nn.Linear(1, 1, device="meta")  # what each projection is to the checkpoint
        projections = projection_names(layer)
        layouts = {self._format(self.get_scheme_dict(linear, f"{name}.0.{projection}")) for projection in projections}
        if len(layouts) > 1:
            raise unserved(f"experts whose projections are in different schemes, as those of {name} are")
        return layouts.pop()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, VocabParallelEmbedding) and self.get_scheme_dict(layer, prefix):
            raise unserved(f"a quantized embedding or output head ({prefix})")
        return super().get_quant_method(layer, prefix)

    def _format(self, scheme: dict[str, Any] | None) -> Format | None:
        if scheme is None:
            return None
        storage = scheme["format"] or self.quant_format
        weights = scheme["weights"]
        inputs = scheme["input_activations"]
        if layout := _served_format(storage, weights, inputs, scheme.get("reordered", False)):
            return layout
        raise unserved(
            f"the compressed-tensors scheme of {_describe(weights)} weights and {_describe(inputs)} activations, "
            f"stored as {storage}"
        )


def _reordered_groups(config: StoredConfig) -> list[StoredConfig]:
    groups = (config.get("config_groups") or {}).values()
    return [group for group in groups if str((group.get("weights") or {}).get("actorder")).lower() in _REORDERED]


def _served_format(
    storage: str, weights: QuantizationArgs, inputs: QuantizationArgs | None, reordered: bool
) -> Format | None:
    if storage == "mxfp4-pack-quantized" and weights.symmetric and (inputs is None or inputs.dynamic is True):
        return formats.mxfp4("weight_packed")
    cover = _cover(weights)
    if cover is None or weights.dynamic:
        return None
    if inputs and not (weights.num_bits == inputs.num_bits == 8 and weights.type == inputs.type):
        return None

    if weights.type == "float":
        static = inputs is not None and not inputs.dynamic
        if storage not in _UNPACKED or weights.num_bits != 8 or not weights.symmetric:
            return None
        if inputs and static and not (inputs.strategy == "tensor" and inputs.symmetric):
            return None
        return formats.fp8(cover, inputs and ("static" if static else "dynamic"))

    if storage == "pack-quantized" and weights.num_bits in (4, 8) and cover[0] == 1:
        return formats.packed_integers(weights.num_bits, cover[1], weights.symmetric, reordered)
    if storage in _UNPACKED and weights.num_bits == 8 and weights.strategy != "block" and not reordered:
        return formats.int8(cover, weights.symmetric)
    return None


def _cover(weights: QuantizationArgs) -> Cover | None:
    match weights.strategy:
        case "tensor":
            return formats.PER_TENSOR
        case "channel":
            return formats.PER_CHANNEL
        case "group" if weights.type == "int":  # floats in groups are the MX formats, whose scales are exponents
            return (1, weights.group_size)
        case "block":
            return tuple(weights.block_structure)
    return None


def _describe(numbers: QuantizationArgs | None) -> str:
    if numbers is None:
        return "16-bit"
    kind, strategy = (getattr(value, "value", value) for value in (numbers.type, numbers.strategy))
    return f"{numbers.num_bits}-bit {kind} per {strategy}"
