"""The public surface as it was first released. Later releases may add to these lists, and must keep what is in them."""

# Each call's parameters, in order, with their defaults. Those after "*" are taken by keyword only.
OPS = {
    "AttentionRule": "scale, window=None, chunk=None, soft_cap=None",
    "AttentionRule.visible": "self, query_positions, key_positions",
    "AttentionRule.scores": "self, products",
    "BlockList": "ids, owners, starts",
    "BlockList.join": "tables, block_size, pad_to=1, device='cpu'",
    "Experts": "gate_up, down, activation='silu', first=0, weight_on_input=False",
    "Gating": "routing, kernel",
    "Gating.__call__": "self, hidden, logits, bias=None",
    "KVCache": "keys, values, block_size",
    "KVCache.zeros": "blocks, block_size, kv_heads, head_size, dtype, device",
    "KVCache.write": "self, slots, keys, values",
    "KVCache.gather": "self, ids",
    "KVCache.key_positions": "self, blocks",
    "Kernels": "sdpa=False, rms_norm=False, rotary=False, moe=False, experts_per_call=None",
    "Routing": "experts, top_k, redundant_experts=0, scoring='softmax', renormalize=True, groups=1, top_groups=1, "
    "scale=1.0, custom=None",
    "kernels_for": "generation, software",
    "mixture_of_experts": "x, weights, ids, experts, *, fused=False, experts_per_call=None",
    "paged_attention": "query, positions, cache, blocks, rule",
    "prefill_attention": "query, positions, owners, cache, blocks, rule, *, fused=False",
    "rms_norm": "x, weight, eps, *, fused=False",
    "rotary": "x, cos, sin, *, interleaved=False, fused=False",
    "select_gating": "routing",
}

# Each variable with its default, and another value that it takes.
VARIABLES = {
    "VLLM_GAUDI_DEVICE": ("auto", "hpu"),
    "VLLM_DELAYED_SAMPLING": ("true", "false"),
    "VLLM_GAUDI_ZERO_RESIDUAL": ("true", "false"),
    "VLLM_GAUDI_FUSED_SDPA": ("true", "false"),
    "VLLM_GAUDI_FUSED_RMS_NORM": ("true", "false"),
    "VLLM_GAUDI_FUSED_ROTARY": ("true", "false"),
    "VLLM_GAUDI_FUSED_MOE": ("true", "false"),
    "VLLM_SKIP_WARMUP": ("false", "true"),
    "VLLM_FULL_WARMUP": ("false", "true"),
    "VLLM_GRAPH_RESERVED_MEM": ("0.0", "0.1"),
    "VLLM_BUCKETING_STRATEGY": ("", "pad"),
    "VLLM_EXPONENTIAL_BUCKETING": ("", "false"),
    "VLLM_BUCKETING_FROM_FILE": ("", "buckets.txt"),
    "HABANA_VISIBLE_MODULES": ("all", "0,1,4,5"),
    "PT_HPU_LAZY_MODE": ("0", "1"),
    **{
        f"VLLM_{axis}_BUCKET_{bound}": ("", "16")
        for axis in ("PROMPT_BS", "PROMPT_QUERY", "PROMPT_SEQ", "PROMPT_CTX", "DECODE_BS", "DECODE_BLOCK")
        for bound in ("MIN", "STEP", "MAX", "PAD_MAX", "PAD_PERCENT")
    },
}

# Each counter with its labels, beside `model_name` and `engine`.
METRICS = [
    ("vllm_gaudi:compiles_after_warmup_total", {}),
    ("vllm_gaudi:real_tokens_total", {}),
    ("vllm_gaudi:padded_tokens_total", {}),
    *(("vllm_gaudi:stage_seconds_total", {"stage": stage}) for stage in ("prepare", "forward", "sample", "callback")),
]

ENTRY_POINTS = ("vllm_gaudi:register_platform", "vllm_gaudi:register_layers", "vllm_gaudi.check.cli:main")
MAKE_TARGETS = ("install", "serve", "test", "test-quick", "test-slow", "lint", "bench", "backport")

PLAN_FIELDS = {"served", "fits", "reason", "weights_bytes", "kv_cache_tokens", "shapes", "alternatives"}

CHECKS = {
    *("vllm-gaudi", "torch", "vllm", "settings", "device", "model"),
    *("FusedRMSNorm", "fused rotary", "FusedSDPA", "mixture_of_experts", "paged attention", "sampling noise"),
    *("mixed batch", "chunked prefill", "prefix hits", "preemption", "sampling options"),
    *("compiles after warm-up", "CPU fallbacks"),
}


def assert_report_has_the_released_form(report):
    """For the JSON of a `vllm-gaudi check` that ran to its end."""
    assert type(report["ok"]) is bool
    assert {check["name"] for check in report["checks"]} >= CHECKS
    for check in report["checks"]:
        assert all(type(check[field]) is str for field in ("name", "detail", "advice"))
        assert check["status"] in ("ok", "warn", "FAIL", "skip")
