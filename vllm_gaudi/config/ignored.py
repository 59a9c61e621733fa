"""Lists variables of Intel's plugin that have no effect here, each with the reason."""

from collections.abc import Mapping

from vllm_gaudi.config.lazy_mode import LAZY_MODE

_BY_REASON = {
    "this plugin always serves in compile mode": (
        LAZY_MODE,
        "PT_HPU_ACC_THREAD_VERSION",
        "PT_HPU_DISABLE_HPUGRAPH_REPLAY_HASHCHECK",
        "PT_HPU_ENABLE_HPUGRAPH_THREAD",
        "PT_HPU_ENABLE_LAZY_COLLECTIVES",
        "PT_HPU_ENABLE_STAGE_SUBMISSION",
        "PT_HPU_LAZY_ACC_PAR_MODE",
        "PT_HPU_LAZY_ACC_VIEW_OPS_MODE",
        "PT_HPU_LAZY_CACHE_DISABLE",
        "PT_HPU_MAX_ACCUM_SIZE",
        "PT_HPU_MAX_COMPOUND_OP_SIZE",
        "PT_HPU_MAX_COMPOUND_OP_SIZE_SS",
        "PT_HPU_MAX_COMPOUND_OP_SYNC",
        "PT_HPU_STAGE_SUBMISSION_MODE",
        "PT_HPUGRAPH_DISABLE_TENSOR_CACHE",
        "PT_HPUGRAPH_ENABLE_DRY_RUN",
        "VLLM_CONFIG_HIDDEN_LAYERS",
        "VLLM_GRAPH_DECODE_STRATEGY",
        "VLLM_GRAPH_PROMPT_RATIO",
        "VLLM_GRAPH_PROMPT_STRATEGY",
    ),
    "decode chooses for each step whether to read the cache in place": (
        "VLLM_CONTIGUOUS_PA",
        "VLLM_DEFRAG",
        "VLLM_DEFRAG_THRESHOLD",
        "VLLM_DEFRAG_WITH_GRAPHS",
        "VLLM_USE_HPU_CONTIGUOUS_CACHE_FETCH",
    ),
    "all prompts of a step already share one flat batch": ("VLLM_MERGED_PREFILL",),
    "use VLLM_GAUDI_FUSED_SDPA": ("VLLM_PROMPT_USE_FUSEDSDPA", "VLLM_PROMPT_USE_FLEX_ATTENTION", "VLLM_NAIVE_IMPL"),
    "use VLLM_GAUDI_FUSED_MOE": ("HPU_FUSED_MOE",),
    "use VLLM_GAUDI_FUSED_MXFP4_MOE": ("HPU_MXFP4_NATIVE",),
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
        "VLLM_HPU_FSDPA_SLICE_WITH_GRAPH_BREAKS",
        "VLLM_FUSEDSDPA_SLIDE_THLD",
        "VLLM_ENABLE_FSDPA_SLICING",
    ),
    "FP8 weights are always fitted to the card's range": (
        "VLLM_SCALE_ADJUSTMENT",
        "HPU_ALIGNED_SCALE",
        "VLLM_HPU_CONVERT_TO_FP8UZ",
    ),
    "FP8 scales are inputs of a graph, so like layers share its recipes": ("RUNTIME_SCALE_PATCHING",),
    "the FP8 cache has fixed scales": ("VLLM_DYNAMIC_KV_QUANT", "VLLM_PER_TOKEN_KV_SCALING_SUPPORT"),
    "state layers have one implementation, and their own memory": (
        "VLLM_COMPACT_GDN",
        "VLLM_GDN_COMPUTE_FP32",
        "VLLM_GDN_EXACT_SOLVE",
        "VLLM_GDN_LEGACY_PHASE_B",
        "VLLM_MAMBA_USE_PYTORCH",
        "VLLM_MAMBA_USE_SELECTIVE_STATE_UPDATE_REF_PT",
        "VLLM_USE_HYBRID_CACHE",
        "VLLM_USE_NAIVE_MAMBA_CACHE_SHARING",
    ),
    "it tunes code that only Intel's plugin has": (
        "VLLM_COS_SIN_RECOMPUTE",
        "VLLM_DISABLE_MARK_SCALES_AS_CONST",
        "VLLM_FLATTEN_INPUT",
        "VLLM_FP32_SOFTMAX_VISION",
        "VLLM_FUSED_BLOCK_SOFTMAX",
        "VLLM_USE_DISPATCH_FN",
    ),
    "use --device cpu": ("VLLM_USE_FAKE_HPU",),
    "use --profiler-config with /start_profile": (
        "VLLM_PROFILER_ENABLED",
        "VLLM_TORCH_PROFILER_DIR",
        "VLLM_PT_PROFILE",
        "VLLM_PROFILE_PROMPT",
        "VLLM_PROFILE_DECODE",
        "VLLM_PROFILE_STEPS",
    ),
    "weights load through vLLM's own loader": ("VLLM_WEIGHT_LOAD_FORCE_SYNC",),
    "small steps gather their experts by default": (
        "VLLM_HPU_MOE_GATHER",
        "VLLM_HPU_MOE_GATHER_RATIO",
        "VLLM_HPU_MOE_GATHER_VERIFY",
    ),
    "the limit follows from the card and its software": ("MAX_EXPERTS_PER_SLICE",),
    "experts take all of a step's tokens at once": ("VLLM_MOE_CHUNK", "VLLM_MOE_TOKEN_BOUNDARY"),
    "ranks sum a layer's result in one piece": ("VLLM_ROW_PARALLEL_CHUNKS", "VLLM_ROW_PARALLEL_CHUNK_THRESHOLD"),
    "a tower's sizes follow from its processor": (
        "VLLM_MULTIMODAL_BUCKETS",
        "VLLM_MULTIMODAL_RESOLUTIONS",
        "VLLM_MM_WARMUP_OUTSIDE_COMPILE_ONLY",
    ),
    "steps are always padded to buckets": ("VLLM_ENABLE_BUCKETING",),
    "top-k keeps as many tokens as vLLM's sampler": ("VLLM_HANDLE_TOPK_DUPLICATES",),
    "use VLLM_LOGGING_LEVEL": ("VLLM_DEBUG", "VLLM_DEVELOPER_MODE"),
    "NIXL always goes through the host, between two servers of this plugin": (
        "VLLM_HPU_HETERO_KV_LAYOUT",
        "VLLM_HPU_NIXL_JOINT_KV",
        "VLLM_HPU_NIXL_STAGING_SLOTS",
        "VLLM_NIXL_DEVICE_TO_DEVICE",
    ),
    "use --kv-transfer-config": ("VLLM_KV_CONNECTOR", "VLLM_KV_TRANSFER_CONFIG"),
    "it is for a feature or model that is not served": (
        "VLLM_ALIBI_USE_FLOAT32_BIASES",
        "VLLM_HPU_MULTI_MODEL_CONFIG",
        "VLLM_MINIMAX_M3_MOE_DECODE_GATHER",
        "VLLM_MINIMAX_M3_MOE_GATHER_MAX_TOKENS",
        "VLLM_MINIMAX_M3_MOE_TOKEN_TILE",
    ),
    "a compile after warm-up is always logged, and `vllm-gaudi check` lists CPU fallbacks": (
        "VLLM_HPU_LOG_STEP_GRAPH_COMPILATION",
        "VLLM_HPU_LOG_STEP_GRAPH_COMPILATION_ALL",
        "VLLM_HPU_LOG_STEP_CPU_FALLBACKS",
        "VLLM_HPU_LOG_STEP_CPU_FALLBACKS_ALL",
    ),
}
IGNORED = {name: reason for reason, names in _BY_REASON.items() for name in names}


def ignored_notes(environ: Mapping[str, str]) -> list[str]:
    """Gives one note for each reason that applies to a variable that is set."""
    notes = []
    for reason, names in _BY_REASON.items():
        if typed := [f"{name}={environ[name].strip()}" for name in names if environ.get(name, "").strip()]:
            notes.append(f"{' '.join(typed)}: No effect; {reason}.")
    return notes
