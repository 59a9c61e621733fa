"""The configs of published models, as far as their size and speed depend on them. They are not the published files."""

from typing import Any

Config = dict[str, Any]
_FULL, _WINDOW, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _shape(layers: int, hidden: int, heads: int, kv_heads: int, head_size: int, inner: int, vocabulary: int) -> Config:
    return {
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
    }


def _delta_net(layers: int, value_heads: int) -> Config:
    return {
        "layer_types": [_LINEAR, _LINEAR, _LINEAR, _FULL] * (layers // 4),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }


def _experts(count: int, top_k: int, inner: int) -> Config:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": inner}


def _named(architecture: str, model_type: str) -> Config:
    return {"architectures": [architecture], "model_type": model_type}


def _with_tower(architecture: str, model_type: str, text: Config) -> Config:
    """Its tower stays off."""
    return {**_named(architecture, model_type), "dtype": "bfloat16", "text_config": text}


_LLAMA = _named("LlamaForCausalLM", "llama")
_SHARED_EXPERT = {"shared_expert_intermediate_size": 512}
_AXES = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
_QWEN3_8 = {
    **_shape(64, 5120, 24, 4, 256, 17408, 248320),
    **_delta_net(64, 48),
    "rope_parameters": _AXES,
    "max_position_embeddings": 262144,
}
_QWEN3_6 = {
    **_shape(40, 2048, 16, 2, 256, 512, 248320),
    **_delta_net(40, 32),
    **_experts(256, 8, 512),
    **_SHARED_EXPERT,
    "rope_parameters": _AXES,
}
_MUSE = {
    **_shape(52, 6656, 32, 2, 128, 19968, 202048),
    "layer_types": [_WINDOW, _WINDOW, _WINDOW, _FULL] * 13,
    "sliding_window": 2048,
}
_QWEN3_30B = {
    **_named("Qwen3MoeForCausalLM", "qwen3_moe"),
    **_shape(48, 2048, 32, 4, 128, 6144, 151936),
    **_experts(128, 8, 768),
}
_SIGMOID_EXPERTS = {
    "dtype": "bfloat16",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 256,
    "quantization_config": _BLOCK_FP8,
}
# For the types that take these, transformers' defaults are the published sizes.
_INDEXED = {**_SIGMOID_EXPERTS, "index_topk": 2048, "index_head_dim": 128}
_DEEPSEEK_POSITIONS = {
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_LLAMA_8B = {**_LLAMA, **_shape(32, 4096, 32, 8, 128, 14336, 128256)}
_LLAMA_70B = {**_LLAMA, **_shape(80, 8192, 64, 8, 128, 28672, 128256)}
_LLAMA_2_7B = {**_LLAMA, **_shape(32, 4096, 32, 32, 128, 11008, 32000), "max_position_embeddings": 4096}
_QWEN3_8B = {
    **_named("Qwen3ForCausalLM", "qwen3"),
    **_shape(36, 4096, 32, 8, 128, 12288, 151936),
    "max_position_embeddings": 40960,
}
_LONG = {"max_position_embeddings": 262144}
_QWEN3_NEXT = {
    **_named("Qwen3NextForCausalLM", "qwen3_next"),
    **_shape(48, 2048, 16, 2, 256, 5120, 151936),
    **_delta_net(48, 32),
    **_experts(512, 10, 512),
    **_SHARED_EXPERT,
    **_LONG,
}
_QWEN3_5_122B = {
    **_shape(48, 3072, 32, 2, 256, 1024, 248320),
    **_delta_net(48, 64),
    **_experts(256, 8, 1024),
    **_LONG,
    "shared_expert_intermediate_size": 1024,
    "rope_parameters": _AXES,
}
_STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
_FP8_NUMBERS = {"type": "float", "num_bits": 8, "symmetric": True}
_DYNAMIC_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**_FP8_NUMBERS, "strategy": "channel", "dynamic": False},
            "input_activations": {**_FP8_NUMBERS, "strategy": "token", "dynamic": True},
        }
    },
}
_FOUR_BITS = {"bits": 4, "group_size": 128}
_GRANITE = _named("GraniteForCausalLM", "granite")
_MISTRAL = _named("MistralForCausalLM", "mistral")


def _quantized(config: Config, how: Config) -> Config:
    return {**config, "quantization_config": how}


MODELS: dict[str, Config] = {
    "Llama-2-7B-AWQ": _quantized(_LLAMA_2_7B, {"quant_method": "awq", "zero_point": True, **_FOUR_BITS}),
    "Llama-2-7B-GPTQ": _quantized(_LLAMA_2_7B, {"quant_method": "gptq", "sym": True, "desc_act": False, **_FOUR_BITS}),
    "Llama-3.1-8B": _LLAMA_8B,
    "Llama-3.1-8B-ModelOpt": _quantized(_LLAMA_8B, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "Llama-3.3-70B": _LLAMA_70B,
    "Llama-3.3-70B-FP8": _quantized(_LLAMA_70B, _DYNAMIC_FP8),
    "Llama-3.1-405B": {**_LLAMA, **_shape(126, 16384, 128, 8, 128, 53248, 128256)},
    "Granite-3.3-2B": {**_GRANITE, **_shape(40, 2048, 32, 8, 64, 8192, 49159)},
    "Granite-3.3-8B": {**_GRANITE, **_shape(40, 4096, 32, 8, 128, 12800, 49159)},
    "Granite-4.0-H-Small": {
        **_named("GraniteMoeHybridForCausalLM", "granitemoehybrid"),
        **_shape(40, 4096, 32, 8, 128, 768, 100352),
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "num_local_experts": 72,
        "num_experts_per_tok": 10,
        "shared_intermediate_size": 1536,
        "mamba_d_state": 128,
        "position_embedding_type": "nope",
    },
    "E5-Mistral-7B": {
        **_named("MistralModel", "mistral"),
        **_shape(32, 4096, 32, 8, 128, 14336, 32000),
        "max_position_embeddings": 32768,
    },
    "Devstral-2-123B": _quantized(
        {**_MISTRAL, **_shape(88, 12288, 96, 8, 128, 28672, 131072), "sliding_window": None}, _STATIC_FP8
    ),
    "Mixtral-8x7B": {**_named("MixtralForCausalLM", "mixtral"), **_shape(32, 4096, 32, 8, 128, 14336, 32000)},
    "MiniMax-M2": _quantized(
        {
            **_named("MiniMaxM2ForCausalLM", "minimax_m2"),
            **_shape(62, 3072, 48, 8, 128, 1536, 200064),
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
            "rotary_dim": 64,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
        _BLOCK_FP8,
    ),
    "DeepSeek-V2-Lite": {
        **_named("DeepseekV2ForCausalLM", "deepseek_v2"),
        **_shape(27, 2048, 16, 16, 64, 10944, 102400),
        **_DEEPSEEK_POSITIONS,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
    },
    "Qwen3-8B": _QWEN3_8B,
    "Qwen3-8B-FP8": _quantized(_QWEN3_8B, _BLOCK_FP8),
    "Qwen3-30B-A3B-FP8-Static": _quantized(_QWEN3_30B, _STATIC_FP8),
    "Qwen3-235B-A22B-FP8": _quantized(
        {**_QWEN3_30B, **_shape(94, 4096, 64, 4, 128, 12288, 151936), **_experts(128, 8, 1536)}, _BLOCK_FP8
    ),
    "Qwen3-Coder-Next-FP8": _quantized(_QWEN3_NEXT, _BLOCK_FP8),
    "Qwen3.5-122B-A10B-FP8": _quantized(
        _with_tower("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", _QWEN3_5_122B), _BLOCK_FP8
    ),
    "Qwen3.8-27B": _with_tower("Qwen3_5ForConditionalGeneration", "qwen3_5", _QWEN3_8),
    "Qwen3-30B-A3B": _QWEN3_30B,
    "Qwen3-30B-A3B-FP8": {**_QWEN3_30B, "quantization_config": _BLOCK_FP8},
    "Qwen3.8-27B-FP8": {
        **_with_tower("Qwen3_5ForConditionalGeneration", "qwen3_5", _QWEN3_8),
        "quantization_config": _BLOCK_FP8,
    },
    "Qwen3.6-35B-A3B-FP8": {
        **_with_tower("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", _QWEN3_6),
        "quantization_config": _BLOCK_FP8,
    },
    "Qwen3-Coder-Next": _QWEN3_NEXT,
    "GPT-OSS-120B": {
        **_named("GptOssForCausalLM", "gpt_oss"),
        **_shape(36, 2880, 64, 8, 64, 2880, 201088),
        "layer_types": [_WINDOW, _FULL] * 18,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "Muse-Glimmer-30B": _with_tower("MuseGlimmerForConditionalGeneration", "muse_glimmer", _MUSE),
    "GLM-5-FP8": {
        **_INDEXED,
        **_named("GlmMoeDsaForCausalLM", "glm_moe_dsa"),
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "DeepSeek-V3.2": {
        **_INDEXED,
        **_named("DeepseekV32ForCausalLM", "deepseek_v32"),
        "index_n_heads": 64,
        **_DEEPSEEK_POSITIONS,
    },
    "DeepSeek-R1": {
        **_named("DeepseekV3ForCausalLM", "deepseek_v3"),  # transformers' defaults are the published sizes
        **_SIGMOID_EXPERTS,
        **_DEEPSEEK_POSITIONS,
    },
    "Nemotron-3-Nano": {
        **_named("NemotronHForCausalLM", "nemotron_h"),
        "dtype": "bfloat16",
        "vocab_size": 131072,
        "hidden_size": 2688,
        "intermediate_size": 1856,
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "time_step_limit": [0.0, 1e30],
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 262144,
    },
}
