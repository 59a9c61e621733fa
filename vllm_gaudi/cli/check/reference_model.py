"""Builds transformers' model in float32. We widen a quantized checkpoint, for which it would need other libraries."""

from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.config import LoadConfig
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import yarn_get_mscale
from vllm.model_executor.model_loader import DefaultModelLoader

from vllm_gaudi.cli.check.on_disk import OnDisk, read_on_demand, tensors_in
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span


def load_reference_model(config: Any, builder: Any = None) -> tuple[Any, bool]:
    """The model, and whether the checkpoint means any activations to be rounded to FP8."""
    model = config.model_config
    weights = _checkpoint(config)
    fp8_inputs = False
    own_config = _transformers_config(model)
    if model.model_arch_config.quantization_config:
        weights, fp8_inputs = _dequantized(weights, config.quant_config)
        vars(own_config).pop("quantization_config", None)
    with torch.device("meta"):
        outline = (builder or _builder(own_config)).from_config(own_config, trust_remote_code=model.trust_remote_code)
    reference, loading = type(outline).from_pretrained(
        None,
        config=own_config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",  # its default leaves out Gemma 2's cap on the scores
        output_loading_info=True,
    )
    missing = sorted(name for name in loading["missing_keys"] if not name.startswith("pooler."))  # which is not read
    if missing:  # they would be random, and the device would get the blame
        raise ValueError(f"transformers finds no {missing[0]} in the checkpoint")
    read_on_demand(reference)
    return _mended(reference), fp8_inputs


def _checkpoint(config: Any) -> dict[str, Tensor]:
    """In transformers' form, even where the engine has read another."""
    model = config.model_config
    loader = DefaultModelLoader(LoadConfig(load_format="hf", download_dir=config.load_config.download_dir))
    paths = loader._prepare_weights(model.model, None, model.revision, False, None)[1]
    return {name: tensor for path in paths for name, tensor in tensors_in(path).items()}


def _dequantized(checkpoint: dict[str, Tensor], quant_config: Any) -> tuple[dict[str, Tensor], bool]:
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in checkpoint.items():
        layer, _, own_name = name.rpartition(".")
        by_layer[layer][own_name] = tensor

    weights = {}
    fp8_inputs = False
    linear = nn.Linear(1, 1, device="meta")
    for layer, tensors in by_layer.items():
        layout = quant_config.format_of(linear, layer)
        if layout and layout.scales and layout.scales.name in tensors:
            fp8_inputs |= layout.fp8_inputs
            biases = {name: tensor for name, tensor in tensors.items() if name == "bias"}
            tensors = {"weight": _widened(layer, layout, tensors), **biases}
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            tensors[name] = _widened_mxfp4(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
        weights.update({f"{layer}.{name}": tensor for name, tensor in tensors.items()})
    return weights, fp8_inputs


def _mended(reference: Any) -> Any:
    """Under YaRN, latent attention's scale grows with `mscale_all_dim`. transformers' DeepSeek-V2 leaves that out."""
    rope = getattr(reference.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("mscale_all_dim"):
        growth = yarn_get_mscale(rope["factor"], rope["mscale_all_dim"]) ** 2
        for layer in reference.modules():
            if hasattr(layer, "kv_lora_rank") and hasattr(layer, "scaling"):
                layer.scaling = layer.qk_head_dim**-0.5 * growth
    return reference


def _transformers_config(model: Any) -> Any:
    """AutoConfig would give vLLM's class for some of transformers' own models, which it cannot build."""
    saved, _ = PreTrainedConfig.get_config_dict(model.model, revision=model.revision)
    if saved.get("model_type") not in CONFIG_MAPPING_NAMES:
        return AutoConfig.from_pretrained(
            model.model, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    return getattr(transformers, CONFIG_MAPPING_NAMES[saved["model_type"]]).from_dict(saved)


def _builder(config: Any) -> Any:
    return AutoModelForImageTextToText if getattr(config, "vision_config", None) else AutoModelForCausalLM


def _widened(name: str, layout: Format, tensors: dict[str, Any]) -> OnDisk:
    stored = layout.codes
    codes = tensors[stored.name].T if stored.transposed else tensors[stored.name]
    rows = codes.shape[0] * (stored.rows or 1)
    columns = codes.shape[1] * (stored.columns or 1)
    whole = Share(Span(0, rows, rows), Span(0, columns, columns))

    def read() -> Any:
        incoming = IncomingMatrix(layout, [Projection(name, whole)], Packing("cpu", torch.float32))
        for own_name, tensor in tensors.items():
            incoming.add(0, own_name, tensor.read())
        return incoming.take()

    return OnDisk(torch.empty(rows, columns, dtype=torch.float32, device="meta"), read)


def _widened_mxfp4(blocks: Any, scales: Any) -> OnDisk:
    experts, outputs, groups, pairs = blocks.shape
    like = torch.empty(experts, groups * pairs * 2, outputs, dtype=torch.float32, device="meta")
    return OnDisk(like, lambda: convert_moe_packed_tensors(blocks.read(), scales.read(), dtype=torch.float32))
