"""Builds transformers' model in float32. We widen a quantized checkpoint, for which it would need other libraries."""

from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import yarn_get_mscale
from vllm.model_executor.model_loader import get_model_loader

from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span


def load_plain(config: Any, builder: Any = None) -> Any:
    model = config.model_config
    options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    options["cache_dir"] = config.load_config.download_dir  # where the engine has put the weights
    own_config = _transformers_config(model)
    builder = builder or _builder(own_config)
    return _mended(builder.from_pretrained(model.model, config=own_config, dtype=torch.float32, **options))


def load_dequantized(config: Any, builder: Any = None) -> tuple[Any, bool]:
    """The model, and whether the checkpoint means any activations to be rounded to FP8."""
    model = config.model_config
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in get_model_loader(config.load_config).get_all_weights(model, nn.Module()):
        layer, _, own_name = name.rpartition(".")
        by_layer[layer][own_name] = tensor

    weights = {}
    fp8_inputs = False
    linear = nn.Linear(1, 1, device="meta")
    for layer, tensors in by_layer.items():
        layout = config.quant_config.format_of(linear, layer)
        if layout and layout.scales and layout.scales.name in tensors:
            fp8_inputs |= layout.fp8_inputs
            biases = {name: tensor for name, tensor in tensors.items() if name == "bias"}
            tensors = {"weight": _widened(layer, layout, tensors), **biases}
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            packed = (tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
            tensors[name] = convert_moe_packed_tensors(*packed, dtype=torch.float32)
        weights.update({f"{layer}.{name}": tensor for name, tensor in tensors.items()})

    plain = _transformers_config(model)
    if plain is None:
        raise ValueError(f"transformers has no class for {model.hf_config.model_type}")
    vars(plain).pop("quantization_config", None)
    model_class = (builder or _builder(plain))._model_mapping[type(plain)]
    reference, loading = model_class.from_pretrained(
        None, config=plain, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):  # they would be random, and the device would get the blame
        raise ValueError(f"transformers finds no {missing[0]} in the widened checkpoint")
    return _mended(reference), fp8_inputs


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
    """None if it has no class of its own. AutoConfig would give vLLM's class for some models, which it cannot build."""
    saved, _ = PreTrainedConfig.get_config_dict(model.model, revision=model.revision)
    if saved.get("model_type") not in CONFIG_MAPPING_NAMES:
        return None
    return getattr(transformers, CONFIG_MAPPING_NAMES[saved["model_type"]]).from_dict(saved)


def _builder(config: Any) -> Any:
    return AutoModelForImageTextToText if getattr(config, "vision_config", None) else AutoModelForCausalLM


def _widened(name: str, layout: Format, tensors: dict[str, Tensor]) -> Any:
    stored = layout.codes
    codes = tensors[stored.name].T if stored.transposed else tensors[stored.name]
    rows = codes.shape[0] * (stored.rows or 1)
    columns = codes.shape[1] * (stored.columns or 1)
    whole = Share(Span(0, rows, rows), Span(0, columns, columns))
    incoming = IncomingMatrix(layout, [Projection(name, whole)], Packing("cpu", torch.float32))
    for own_name, tensor in tensors.items():
        incoming.add(0, own_name, tensor)
    return incoming.take()
