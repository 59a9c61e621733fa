"""What quantized weights, an FP8 cache and a latent cache take on the stand-in."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from habana_frameworks.torch import hpu
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.standin import SHAPE, THIN, Engine
from vllm_gaudi.plugin.worker import assemble

_FOUR_BITS = {"bits": 4, "group_size": 128}
FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "zero_point": True, **_FOUR_BITS},
}
CACHE_BYTES = 64 << 20
LATENT = {"kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 64, "v_head_dim": 64, "q_lora_rank": 128}


def _measured(model: str, shape: dict[str, Any], **options: Any) -> tuple[Engine, dict[str, float]]:
    """The device's bytes after loading, and at their peak during it."""
    build_model = assemble._build_model
    figures = {}

    def build_and_measure(*arguments: Any) -> Any:
        built = build_model(*arguments)
        tensors = {id(tensor): tensor for tensor in (*built.parameters(), *built.buffers())}
        figures["packed"] = hpu.memory_allocated() - sum(tensor.nbytes for tensor in tensors.values())
        figures["peak_beyond_final"] = hpu.max_memory_allocated() - hpu.memory_allocated()
        return built

    with mock.patch.object(assemble, "_build_model", build_and_measure):
        engine = Engine(model, shape, **options)
    config = engine.config
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    inner = config["intermediate_size"] * config.get("num_local_experts", 1)
    layer_bytes = 2 * config["hidden_size"] * (2 * heads * config["head_dim"] + 3 * inner)
    return engine, {
        "share_of_bfloat16": round(figures["packed"] / (layer_bytes * config["num_hidden_layers"]), 3),
        "loading_peak_in_layers": round(figures["peak_beyond_final"] / layer_bytes, 3),
    }


def weights(model: str, name: str) -> dict[str, Any]:
    """A short context keeps warm-up short. It changes none of these figures but the shapes at ready."""
    shape = {"quantization_config": FORMATS[name], "max_position_embeddings": 256}
    engine, sizes = _measured(model, shape, max_model_len=256, max_num_batched_tokens=128, max_num_seqs=8)
    step = engine.decode_cost([engine.tokens(40 + 20 * number) for number in range(8)], settle=12, steps=5)
    return {
        **sizes,
        **engine.compiles(),
        "decode_step": {name: step[name] for name in ("launches", "uploads", "reads")},
    }


def at_load() -> dict[str, float]:
    """`--quantization fp8`, on a checkpoint that is really read."""
    shape = {"max_position_embeddings": 256}
    config = AutoConfig.for_model("llama", **{**SHAPE, **shape})
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        options = {"quantization": "fp8", "max_model_len": 256, "enforce_eager": True}
        return _measured("llama", shape, weights=Path(folder, "model.safetensors"), **options)[1]


def cache(model: str, dtype: str = "auto") -> dict[str, Any]:
    """How many blocks of 128 tokens fit in 64 MiB, and what the device then holds."""
    shape = {**THIN, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    if model == "deepseek_v3":
        shape = {**THIN, **LATENT, "num_attention_heads": 16, "num_key_value_heads": 16}
    limits = {"max_model_len": 256, "max_num_batched_tokens": 128, "max_num_seqs": 8, "num_gpu_blocks_override": None}
    engine = Engine(model, shape, kv_cache_dtype=dtype, kv_cache_memory_bytes=CACHE_BYTES, **limits)
    layers = engine.runner.cache.layers
    held = sum(tensor.nbytes for layer in layers for tensor in layer.cache.tensors())
    blocks = len(layers[0].cache.keys) // 128
    step = engine.decode_cost([engine.tokens(40 + 20 * number) for number in range(8)], settle=12, steps=5)
    return {
        "blocks": blocks,
        "bytes_per_token_and_layer": held // (blocks * 128 * len(layers)),
        "shapes_after_ready": engine.compiles()["shapes_after_ready"],
        "decode_launches": step["launches"],
    }
