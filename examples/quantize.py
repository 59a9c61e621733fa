"""Rounds a dense model's linear layers to FP8 or to 4 bits, and saves a checkpoint that `vllm serve` takes.

    python examples/quantize.py HuggingFaceTB/SmolLM2-135M-Instruct smol-fp8
    python examples/quantize.py HuggingFaceTB/SmolLM2-135M-Instruct smol-w4 --format w4a16 --group-size 64

Each weight goes to its nearest code, with no calibration. GPTQ or AWQ, as llm-compressor has them, lose less in 4 bits.
"""

import argparse
import sys

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, is_module_quantized
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESETS = {"fp8": "FP8_DYNAMIC", "w4a16": "W4A16_ASYM"}


def quantize(name: str, folder: str, kind: str = "fp8", group_size: int = 128) -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    scheme = preset_name_to_scheme(PRESETS[kind], ["Linear"])
    if kind == "w4a16":
        widths = {layer.in_features for layer in model.modules() if isinstance(layer, torch.nn.Linear)}
        if group_size < 1 or any(width % group_size for width in widths):
            sys.exit(f"--group-size must divide the model's widths, {sorted(widths)}.")
        scheme.weights.group_size = group_size
    apply_quantization_config(model, QuantizationConfig(config_groups={"layers": scheme}, ignore=["lm_head"]))

    for layer in filter(is_module_quantized, model.modules()):
        groups = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        layer.weight_scale.data.copy_(scales)
        if not scheme.weights.symmetric:
            layer.weight_zero_point.data.copy_(zeros)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", help="where to save the result")
    parser.add_argument("--format", choices=PRESETS, default="fp8")
    parser.add_argument("--group-size", type=int, default=128, help="for w4a16: how many inputs share a scale")
    args = parser.parse_args()
    quantize(args.model, args.folder, args.format, args.group_size)
