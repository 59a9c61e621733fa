"""Builds transformers' model in float32."""

from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import yarn_get_mscale
from vllm.model_executor.model_loader import DefaultModelLoader

from vllm_gaudi.cli.check.dequantized import dequantized
from vllm_gaudi.cli.check.on_disk import read_on_demand, tensors_in
from vllm_gaudi.plugin.compat.settled import of_type, present
from vllm_gaudi.plugin.quantization.served import Served


def load_reference_model(config: VllmConfig, builder: Any = None) -> tuple[PreTrainedModel, bool]:
    """Gives the model, and whether the checkpoint means any activations to be rounded to FP8."""
    model = config.model_config
    weights = _checkpoint(config)
    fp8_inputs = False
    own_config = _transformers_config(model)
    if model.hf_overrides:
        model._apply_dict_overrides(own_config, of_type(model.hf_overrides, dict))
    if model.model_arch_config.quantization_config:
        weights, fp8_inputs = dequantized(weights, cast(Served, config.quant_config))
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
    if getattr(listener := getattr(reference.base_model, "audio_tower", None), "_supports_sdpa", False):
        present(listener).set_attn_implementation("sdpa")  # transformers 5.13 reads Gemma 4's eager mask inverted
    read_on_demand(reference)
    return _mended(reference), fp8_inputs


def _checkpoint(config: VllmConfig) -> dict[str, Tensor]:
    """Gives the checkpoint in transformers' form, even where the engine has read another."""
    model = config.model_config
    loader = DefaultModelLoader(LoadConfig(load_format="hf", download_dir=config.load_config.download_dir))
    paths = loader._prepare_weights(model.model, None, model.revision, False, None)[1]
    return {name: tensor for path in paths for name, tensor in tensors_in(path).items()}


def _mended(reference: PreTrainedModel) -> PreTrainedModel:
    """Under YaRN, latent attention's scale grows with `mscale_all_dim`. transformers' DeepSeek-V2 leaves that out."""
    rope = getattr(reference.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("mscale_all_dim"):
        growth = yarn_get_mscale(rope["factor"], rope["mscale_all_dim"]) ** 2
        for layer in reference.modules():
            if hasattr(layer, "kv_lora_rank") and hasattr(layer, "scaling"):
                vars(layer)["scaling"] = vars(layer)["qk_head_dim"] ** -0.5 * growth
    return reference


def _transformers_config(model: ModelConfig) -> PreTrainedConfig:
    """AutoConfig would give vLLM's class for some of transformers' own models, which it cannot build."""
    source = model.hf_config_path or model.model
    saved, _ = PreTrainedConfig.get_config_dict(source, revision=model.revision)
    if saved.get("model_type") not in CONFIG_MAPPING_NAMES:
        return AutoConfig.from_pretrained(source, revision=model.revision, trust_remote_code=model.trust_remote_code)
    return getattr(transformers, CONFIG_MAPPING_NAMES[saved["model_type"]]).from_dict(saved)


def _builder(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if getattr(config, "vision_config", None) else AutoModelForCausalLM
