"""Defines a config class for each method. It says in which format a layer is stored."""

from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import DEPRECATED_QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.fbgemm_fp8 import FBGEMMFp8Config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.models.utils import WeightsMapper
from vllm.scalar_type import scalar_types

from vllm_gaudi.plugin.quantization.auto_round import AutoRound
from vllm_gaudi.plugin.quantization.compressed import CompressedTensors
from vllm_gaudi.plugin.quantization.mxfp4 import Mxfp4ExpertsMethod
from vllm_gaudi.plugin.quantization.names import AUTO_ROUND, AWQ_NAMES, GPTQ_NAMES, unserved
from vllm_gaudi.plugin.quantization.served import Served, StoredConfig
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.formats import PER_CHANNEL, PER_TENSOR, Format


class Fp8(Served, Fp8Config):
    def read_further(self, config: StoredConfig) -> None:
        if self.store_dtype not in (None, "fp8", "mxfp4"):
            raise unserved(f"experts in {self.store_dtype}")
        if config.get("fmt") not in (None, "e4m3", "float8_e4m3fn"):
            raise unserved(f"FP8 weights in {config['fmt']}")

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        if is_layer_skipped(name, self.ignored_layers, self.packed_modules_mapping):
            return None
        if self.store_dtype == "mxfp4" and (isinstance(layer, RoutedExperts) or ".experts." in name):
            return formats.mxfp4("weight")
        if self.weight_block_size:
            rows, columns = self.weight_block_size
            return formats.fp8((rows, columns), self.activation_scheme, "weight_scale_inv")
        return formats.fp8(PER_TENSOR, self.activation_scheme)


class Fp8AtLoad(Served, Fp8Config):
    """It serves `--quantization fp8` on a 16-bit checkpoint."""

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        """Replicated layers are small. Most are routers, where rounding would send tokens to other experts."""
        is_selected = self.inc is None or self.inc.selects(*_as_inc_sees(layer, name))
        return formats.FP8_AT_LOAD if is_selected and not isinstance(layer, ReplicatedLinear) else None


def _as_inc_sees(layer: nn.Module, name: str) -> tuple[str, tuple[str, ...]]:
    """Gives the name and the types that the layer has in Intel's plugin."""
    if isinstance(layer, RoutedExperts):
        return f"{name}.moe_op", ("VllmMixtureOfExpertsOp", "MoeMatmul")
    return name, (type(layer).__name__,)


class Fbgemm(Served, FBGEMMFp8Config):
    """Its upper bound for an activation's scale is not used, so no activation saturates."""

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        if is_layer_skipped(name, self.ignore_list, self.packed_modules_mapping):
            return None
        return formats.fp8(PER_CHANNEL, "dynamic")


class ModelOpt(Served, ModelOptFp8Config):
    _FORMATS: ClassVar[dict[str, Format]] = {
        "FP8": formats.fp8(PER_TENSOR, "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": formats.fp8(PER_CHANNEL, "dynamic"),
        "FP8_PB_WO": formats.fp8((128, 128), "dynamic"),  # with FP8 activations despite its name, as in vLLM
    }

    def read_further(self, config: StoredConfig) -> None:
        if self.quant_method not in self._FORMATS:
            raise unserved(f"ModelOpt's {self.quant_method}")

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        return None if self.is_layer_excluded(name) else self._FORMATS[self.quant_method]


class Awq(Served, AutoAWQConfig):
    def read_further(self, config: StoredConfig) -> None:
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        if version != "gemm":
            raise unserved(f"AWQ's layout {version}")
        if not self.zero_point:
            raise unserved("AWQ without zero points")
        _refuse_quantized_head(self)

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        return formats.awq(formats.group_of(self.group_size))


class Gptq(Served, AutoGPTQConfig):
    # vLLM's own table lacks the asymmetric kinds. Only its keys are used.
    TYPE_MAP = dict.fromkeys(product((4, 8), (True, False)), scalar_types.uint4b8)
    _VERSIONS: ClassVar[dict[str, int]] = {"gptq": 1, "gptq_v2": 2}
    renamed_prefixes: Mapping[str, str | None] = {}  # from the checkpoint's names to vLLM's

    @staticmethod
    def for_vllms_parser(config: StoredConfig) -> StoredConfig:
        """vLLM 0.36.0 would refuse activation order, also in a rule."""
        return {**config, "desc_act": False, "dynamic": {}}

    def read_further(self, config: StoredConfig) -> None:
        self.desc_act = bool(config.get("desc_act"))
        self.dynamic = config.get("dynamic") or {}
        named = config.get("checkpoint_format") or config.get("format") or "gptq"
        layout = "marlin" if config.get("is_marlin_format") else str(named).lower()
        if layout not in self._VERSIONS:
            raise unserved(f"GPTQ's layout {layout}")
        self.version = self._VERSIONS[layout]
        _refuse_quantized_head(self)

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        """vLLM 0.36.0 would drop each g_idx before we see it."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.renamed_prefixes = {**hf_to_vllm_mapper.orig_to_new_prefix, **self.renamed_prefixes}

    def format_of(self, layer: nn.Module, name: str) -> Format | None:
        """The rules name the checkpoint's modules, and one layer may hold several. Unquantized ones fit any format."""
        rules = [self._rule_for(module) for module in self.modules_in(layer, name)]
        if all(rule is None for rule in rules):  # a rule that was written for vLLM may name the whole layer
            rules = [get_dynamic_override(self, name)]
        layouts = {self._format(rule or {}, name) for rule in rules if rule is not False}
        if len(layouts) > 1:
            raise unserved(f"GPTQ rules that give the matrices of {name}, which run as one, different schemes")
        return layouts.pop() if layouts else None

    def _rule_for(self, module: str) -> Any:
        """Gives the changes to the scheme, False for a module that is not quantized, or None."""
        renamed = self.renamed_prefixes.items()
        former_names = (old + module.removeprefix(new) for old, new in renamed if new and module.startswith(new))
        rules = (get_dynamic_override(self, name) for name in (module, *former_names))
        return next((rule for rule in rules if rule is not None), None)

    def _format(self, rule: dict[str, Any], name: str) -> Format:
        usual = {"bits": self.weight_bits, "group_size": self.group_size, "sym": self.is_sym, "desc_act": self.desc_act}
        scheme = {**usual, **rule}
        if (scheme["bits"], scheme["sym"]) not in self.TYPE_MAP:
            raise unserved(f"GPTQ in {scheme['bits']} bits, which {name} has")
        group = formats.group_of(scheme["group_size"])
        return formats.gptq(scheme["bits"], group, scheme["sym"], bool(group and scheme["desc_act"]), self.version)


class Mxfp4(Served, GptOssMxfp4Config):
    def format_of(self, layer: nn.Module, name: str) -> None:
        """Only the experts are quantized, and they have a method of their own."""

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            return Mxfp4ExpertsMethod(layer.moe_config, self.loading.experts, self.loading.dummy)
        return super().get_quant_method(layer, prefix)

    def is_mxfp4_quant(self, prefix: str, layer: nn.Module) -> bool:
        """It says no, or vLLM would pad the layer's sizes for its own kernels."""
        return False


def _refuse_quantized_head(config: Awq | Gptq) -> None:
    if config.lm_head_quantized:
        raise unserved("a quantized output head (lm_head)")


def register_configs() -> None:
    classes = {
        "fp8": Fp8,
        "compressed-tensors": CompressedTensors,
        "modelopt": ModelOpt,
        "fbgemm_fp8": Fbgemm,
        AUTO_ROUND: AutoRound,
        "gpt_oss_mxfp4": Mxfp4,
        **dict.fromkeys(AWQ_NAMES, Awq),
        **dict.fromkeys(GPTQ_NAMES, Gptq),
    }
    for name, config_class in classes.items():
        register_quantization_config(name)(config_class)
        if name in DEPRECATED_QUANTIZATION_METHODS:  # only vLLM's own kernels are
            DEPRECATED_QUANTIZATION_METHODS.remove(name)
