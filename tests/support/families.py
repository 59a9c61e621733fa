"""The configs of tiny models with sinks, shared caches, multi-axis positions or state."""

_WINDOW, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "layer_types": [_WINDOW, _FULL] * 2,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 288,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", _FULL],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_NO_SHARED_EXPERT = {"shared_expert_intermediate_size": 0, "norm_topk_prob": True}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
# These say how weights start. transformers 5.13 also clamps steps to the first, but only without its fused kernels.
_UNCLAMPED_STEPS = {"time_step_min": 1e-9, "time_step_max": 1e5}
_LFM2_SIZES = {"conv_L_cache": 3, "conv_dim": 128, "block_dim": 128}


def _axes(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **others}}


_QWEN3_5 = {**_DELTA_NET, **_axes(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25)}

# name: (model type, config), as in models.py
WINDOWED = {
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 24, "num_local_experts": 8, "intermediate_size": 96, "swiglu_limit": 7.0},
    ),
    "gemma4": ("gemma4_text", {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    "gemma4_moe": (
        "gemma4_text",
        {**_GEMMA4, **_GEMMA4_EXPERTS, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4_e4b": ("gemma4_text", {**_GEMMA4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16}),
}
MULTI_AXIS = {
    "qwen2_5_vl": ("qwen2_5_vl", _axes(4, 6, 6)),
    "qwen3_vl": ("qwen3_vl", {"head_dim": 32, **_axes(6, 5, 5, mrope_interleaved=True)}),
}
HYBRID = {
    "qwen3_5": ("qwen3_5", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe", {**_QWEN3_5, **_QWEN_EXPERTS}),
    "qwen3_next": ("qwen3_next", {**_DELTA_NET, **_QWEN_EXPERTS}),
    "granite4": (
        "granitemoehybrid",
        {
            **_MAMBA2,
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 4,
            "shared_intermediate_size": 64,
            "position_embedding_type": "nope",
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.7,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M-*M",
            "num_hidden_layers": 4,
            "head_dim": 32,
            "mamba_num_heads": 8,
            "mamba_head_dim": 32,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 256,  # transformers passes this model's state wrongly from one chunk to the next
            **_UNCLAMPED_STEPS,
        },
    ),
    "falcon_h1": (
        "falcon_h1",
        {
            **_MAMBA2,
            "head_dim": 32,
            "mamba_d_ssm": 128,
            "mamba_n_groups": 2,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "ssm_multipliers": [0.9, 1.1, 1.2, 0.8, 0.7],
            "mlp_multipliers": [1.1, 0.9],
        },
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", _FULL], "tie_word_embeddings": True, **_LFM2_SIZES}),
}
HYBRID["nemotron_3"] = (  # its experts have no gate
    "nemotron_h",
    {
        **HYBRID["nemotron_h"][1],
        "hybrid_override_pattern": "ME*E",
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 2.5,
    },
)
FAMILIES = {**WINDOWED, **MULTI_AXIS, **HYBRID}
# Built from the same layers, or on Intel's list. Only the slow tests run these.
RELATIVES = {
    "gemma4_with_towers": ("gemma4", {**WINDOWED["gemma4_e4b"][1], "pad_token_id": 287}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {**MULTI_AXIS["qwen3_vl"][1], **_QWEN_EXPERTS, **_NO_SHARED_EXPERT}),
    "lfm2_moe": ("lfm2_moe", {**HYBRID["lfm2"][1], **_QWEN_EXPERTS, "num_dense_layers": 1}),
    "nemotron_3_latent": ("nemotron_h", {**HYBRID["nemotron_3"][1], "moe_latent_size": 64}),
    "zamba2": (
        "zamba2",
        {
            "num_hidden_layers": 4,
            "num_key_value_heads": 4,
            "layers_block_type": ["mamba", "hybrid"] * 2,
            "mamba_d_state": 16,
            "tie_word_embeddings": True,
            **_UNCLAMPED_STEPS,
        },
    ),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 24}),
    "qwen2": ("qwen2", {}),
    "granite": ("granite", {"attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 2.0}),
    "gpt_bigcode": ("gpt_bigcode", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "hunyuan": ("hunyuan_v1_dense", {"head_dim": 32, "use_qk_norm": True}),
    "minimax_m2": (
        "minimax_m2",
        {
            "head_dim": 32,
            "rotary_dim": 32,
            "num_local_experts": 8,
            "use_routing_bias": True,
            "scoring_func": "sigmoid",
            "num_experts_per_tok": 2,
        },
    ),
}
# Only vLLM 0.36.0 has these.
_GRANITE_WINDOWS = {"sliding_window": 24, "layer_types": [_WINDOW, _FULL], **RELATIVES["granite"][1]}
NEWER = {
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {**_QWEN3_5, **_QWEN_EXPERTS}),
    "granite_swa": ("granite_swa", _GRANITE_WINDOWS),
    "granitemoe_swa": ("granitemoe_swa", {**_GRANITE_WINDOWS, "num_local_experts": 4, "shared_intermediate_size": 64}),
    "muse_glimmer": ("muse_glimmer", {"head_dim": 32, "sliding_window": 24, "num_hidden_layers": 4}),
    "lfm3": (
        "lfm3",
        {
            "head_dim": 32,
            "sliding_window": 24,
            "num_hidden_layers": 3,
            "layer_types": ["conv", _WINDOW, _FULL],
            "tie_word_embeddings": True,
        },
    ),
}

PROJECTORS = {"muse_glimmer": {"out_hidden_size": 128, "projector_hidden_size": 16}}
# The towers of those that are published only with one. Those that tests run are in vision.py.
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
TOWERS = {
    "qwen2_5_vl": {**_TOWER, "fullatt_block_indexes": [0]},
    "qwen3_vl": {**_TOWER, "deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": {**_TOWER, "deepstack_visual_indexes": [0]},
    "gemma4_with_towers": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 16,
        "head_dim": 8,
        "position_embedding_size": 16,
    },
    "muse_glimmer": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2},
    "qwen3_5": _TOWER,
    "qwen3_5_moe": _TOWER,
}


def flags_of(name):
    return {"language_model_only": True} if name in TOWERS else {}
