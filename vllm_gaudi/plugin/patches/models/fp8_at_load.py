"""Gives `--quantization fp8` on a 16-bit checkpoint our own config.

0.26.0 would give it that of an FP8 checkpoint. 0.36.0 would give it one that refuses float32, and call the flag
deprecated.
"""

from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.model_executor.model_loader.weight_utils:get_quant_config")
def get_quant_config(original: Original, model_config: ModelConfig, load_config: LoadConfig) -> QuantizationConfig:
    if model_config.quantization != "fp8" or model_config.model_arch_config.quantization_config:
        return original(model_config, load_config)
    from vllm_gaudi.plugin.quantization.configs import Fp8AtLoad

    return Fp8AtLoad()
