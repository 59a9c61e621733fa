"""The configs of published models, as far as their speed depends on them."""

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
_QWEN3_8 = {**_shape(64, 5120, 24, 4, 256, 17408, 248320), **_delta_net(64, 48), "rope_parameters": _AXES}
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
MODELS: dict[str, Config] = {
    "Llama-3.1-8B": {**_LLAMA, **_shape(32, 4096, 32, 8, 128, 14336, 128256)},
    "Llama-3.3-70B": {**_LLAMA, **_shape(80, 8192, 64, 8, 128, 28672, 128256)},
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
    "Qwen3-Coder-Next": {
        **_named("Qwen3NextForCausalLM", "qwen3_next"),
        **_shape(48, 2048, 16, 2, 256, 5120, 151936),
        **_delta_net(48, 32),
        **_experts(512, 10, 512),
        **_SHARED_EXPERT,
    },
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
