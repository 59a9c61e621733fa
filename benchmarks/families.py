"""Models with sinks, cache groups or state on the stand-in: what they compile, and what their caches hold."""

from typing import Any

from benchmarks.standin import Engine

_WINDOW, _FULL = "sliding_attention", "full_attention"
_SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "max_position_embeddings": 1024}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_GPT_OSS = {"architectures": ["GptOssForCausalLM"], "num_local_experts": 4, "sliding_window": 128, **_EXPERTS}
_GEMMA4 = {"architectures": ["Gemma4ForCausalLM"], "global_head_dim": 32, "vocab_size_per_layer_input": 1024}
_DELTA_NET = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 16}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": [0]}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
# name: the model type, its config, and the key and the pair of values that say what each layer is
FAMILIES: dict[str, tuple[str, dict[str, Any], str, list[str]]] = {
    "gpt-oss": ("gpt_oss", _GPT_OSS, "layer_types", [_WINDOW, _FULL]),
    "gpt-oss-mxfp4": (
        "gpt_oss",
        {**_GPT_OSS, "quantization_config": {"quant_method": "mxfp4"}},
        "layer_types",
        [_WINDOW, _FULL],
    ),
    "gemma4": ("gemma4_text", {**_GEMMA4, "hidden_size_per_layer_input": 0}, "layer_types", [_WINDOW, _FULL]),
    "gemma4-e4b": (
        "gemma4_text",
        {**_GEMMA4, "hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2},
        "layer_types",
        [_WINDOW, _FULL],
    ),
    "qwen3-vl": (
        "qwen3_vl",
        {"architectures": ["Qwen3VLForConditionalGeneration"], "vision_config": _TOWER, "rope_parameters": _AXES},
        "layer_types",
        [_FULL, _FULL],
    ),
    "qwen3.5": (
        "qwen3_5",
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "vision_config": _TOWER,
            "rope_parameters": _AXES,
            "partial_rotary_factor": 1.0,
            **_DELTA_NET,
        },
        "layer_types",
        ["linear_attention", _FULL],
    ),
    "qwen3-next": (
        "qwen3_next",
        {"architectures": ["Qwen3NextForCausalLM"], "num_experts": 4, **_EXPERTS, **_DELTA_NET},
        "layer_types",
        ["linear_attention", _FULL],
    ),
    "granite4": (
        "granitemoehybrid",
        {"architectures": ["GraniteMoeHybridForCausalLM"], "shared_intermediate_size": 32, **_MAMBA2},
        "layer_types",
        ["mamba", "attention"],
    ),
    "nemotron-h": (
        "nemotron_h",
        {"architectures": ["NemotronHForCausalLM"], "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16},
        "hybrid_override_pattern",
        ["M", "*"],
    ),
    "falcon-h1": (
        "falcon_h1",
        {"architectures": ["FalconH1ForCausalLM"], "mamba_d_ssm": 64, **_MAMBA2},
        "",
        [],
    ),
    "lfm2": (
        "lfm2",
        {"architectures": ["Lfm2ForCausalLM"], "conv_dim": 64, "block_dim": 64, "conv_L_cache": 3},
        "layer_types",
        ["conv", _FULL],
    ),
}


def counts(name: str, depth: int) -> dict[str, Any]:
    """Prompts of up to 700 tokens arrive beside decodes, and then 8 requests decode."""
    model_type, own, key, pair = FAMILIES[name]
    shape = {**_SMALL, **own, "num_hidden_layers": depth}
    if key:
        kinds = pair * (depth // 2)
        shape[key] = "".join(kinds) if key.endswith("pattern") else kinds
    limits = {"max_model_len": 1024, "max_num_batched_tokens": 512, "max_num_seqs": 8}
    memory = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1 << 25}  # so that windows are cache groups
    engine = Engine(model_type, shape, language_model_only="vision_config" in own, **limits, **memory)
    for length in (3, 700, 1, 64, 300, 130, 20, 520, 65, 9):
        engine.add(engine.tokens(length), 6)
        engine.step()
    engine.drain()
    step = engine.decode_cost([engine.tokens(40 + 20 * number) for number in range(8)], settle=12, steps=5)
    return {**engine.compiles(), "decode_step": {each: step[each] for each in ("launches", "uploads", "reads")}}


def requests_in_memory(freed: bool) -> dict[str, Any]:
    """The most requests of 16,384 tokens that decode at once in 12.5 MiB, with five windows of 512 in six layers."""
    length = 16384
    shape = {
        **_SMALL,
        "architectures": ["Gemma3ForCausalLM"],
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 6,
        "layer_types": [_WINDOW] * 5 + [_FULL],
        "sliding_window": 512,
        "max_position_embeddings": length,
    }
    limits = {"max_model_len": length, "max_num_batched_tokens": 2048, "num_gpu_blocks_override": None}
    memory = {"kv_cache_memory_bytes": 25 << 19, "disable_hybrid_kv_cache_manager": not freed}
    engine = Engine("gemma3_text", shape, enforce_eager=True, **limits, **memory)
    scheduler = engine.engine.engine_core.engine_core.scheduler
    for _ in range(12):
        engine.add(engine.tokens(length - 128), 128)
    most = 0
    while not engine.finished:
        engine.step()
        most = max(most, sum(request.num_output_tokens > 0 for request in scheduler.running))
    return {"decoding_at_once": most}
