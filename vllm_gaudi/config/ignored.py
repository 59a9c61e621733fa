"""Variables of Intel's plugin that have no effect here, each with the reason."""

from collections.abc import Mapping

_BY_REASON = {
    "decode reads blocks through a list, so the cache needs no order": (
        "VLLM_CONTIGUOUS_PA",
        "VLLM_DEFRAG",
        "VLLM_DEFRAG_THRESHOLD",
    ),
    "all prompts of a step already share one flat batch": ("VLLM_MERGED_PREFILL",),
    "use VLLM_GAUDI_FUSED_SDPA": ("VLLM_PROMPT_USE_FUSEDSDPA",),
    "use VLLM_GAUDI_SOFTMAX=fp32": ("VLLM_FP32_SOFTMAX",),
    "layers always share one graph; --enforce-eager turns compiling off": (
        "VLLM_T_COMPILE_REGIONAL_COMPILATION",
        "VLLM_T_COMPILE_DYNAMIC_SHAPES",
        "VLLM_T_COMPILE_FULLGRAPH",
    ),
    "attention over long context always goes in slices": (
        "VLLM_HPU_FSDPA_SLICE_ENABLED",
        "VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD",
        "VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE",
    ),
    "FP8 needs no calibration: use an FP8 checkpoint, or --quantization fp8": ("QUANT_CONFIG",),
    "FP8 weights are always fitted to the card's range": ("VLLM_SCALE_ADJUSTMENT",),
    "use --profiler-config with /start_profile": ("VLLM_PROFILER_ENABLED",),
    "weights load through vLLM's own loader": ("VLLM_WEIGHT_LOAD_FORCE_SYNC",),
    "lazy mode is not supported": ("VLLM_CONFIG_HIDDEN_LAYERS",),
    "the limit follows from the card and its software": ("MAX_EXPERTS_PER_SLICE",),
    "a compile after warm-up is always logged, and `vllm-gaudi check` lists CPU fallbacks": (
        "VLLM_HPU_LOG_STEP_GRAPH_COMPILATION",
        "VLLM_HPU_LOG_STEP_GRAPH_COMPILATION_ALL",
        "VLLM_HPU_LOG_STEP_CPU_FALLBACKS",
        "VLLM_HPU_LOG_STEP_CPU_FALLBACKS_ALL",
    ),
}
IGNORED = {name: reason for reason, names in _BY_REASON.items() for name in names}


def ignored_warning(environ: Mapping[str, str]) -> str | None:
    """One message for all such variables that are set."""
    found = [f"{name} ({reason})" for name, reason in IGNORED.items() if environ.get(name, "").strip()]
    return f"These variables of Intel's plugin have no effect here: {'; '.join(found)}." if found else None
