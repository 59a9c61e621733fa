"""Lists the fields of vLLM's config, and its variables, that are refused for their value alone.

vLLM leaves most of them to its own runner, so ours would ignore them in silence. Each field that is not here is
accounted for in tests/plugin/platform/config_fields.yaml.
"""

from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

import vllm.envs

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Refusal(NamedTuple):
    """It applies when the field's value is true, unless it lists the values that are served, or those that are not."""

    feature: str
    served: tuple[object, ...] = ()
    unserved: tuple[object, ...] = ()

    def applies_to(self, value: object) -> bool:
        if isinstance(value, Enum):
            value = value.name
        if self.served:
            return value not in self.served
        if self.unserved:
            return value in self.unserved
        return bool(value)


_ROUTED_EXPERTS = Refusal("returning routed experts (--enable-return-routed-experts)")

# By the path from VllmConfig to the field's owner, and by the field's name.
FIELDS: dict[str, dict[str, Refusal]] = {
    "": {
        "diffusion_config": Refusal("diffusion (--diffusion-config)"),
        "ec_transfer_config": Refusal("encoder cache connectors (--ec-transfer-config)"),
        "engram_config": Refusal("engram layers (--engram-config)"),
        "model_share_config": Refusal("sharing weights with other engines (--model-share-config)"),
        "watermark_config": Refusal("watermarking (--watermark-config)"),
        "weight_transfer_config": Refusal("weight transfer (--weight-transfer-config)"),
    },
    "attention_config": {
        "backend": Refusal("choosing an attention backend (--attention-backend)"),
        "backend_per_kind": Refusal("backend_per_kind in --attention-config"),
        "hisparse_config": Refusal("hisparse_config in --attention-config"),
        "use_non_causal": Refusal("use_non_causal in --attention-config"),
    },
    "aux_output_config": {
        "enable_return_routed_experts": _ROUTED_EXPERTS,
    },
    "cache_config": {
        "mamba_ssm_cache_dtype": Refusal(
            "a quantized state (--mamba-ssm-cache-dtype)",
            served=("auto", "float32", "float16", "bfloat16"),
        ),
        "sliding_window_cache_dtype": Refusal(
            "a --kv-cache-dtype that gives windows a type of their own (sliding_window_cache_dtype)"
        ),
        "use_replayssm": Refusal("replaying the inputs of state layers (--use-replayssm)"),
    },
    "compilation_config": {
        # Each norm would become an opaque op, at which a card cuts its graph.
        "ir_enable_torch_wrap": Refusal("ir_enable_torch_wrap in --compilation-config"),
    },
    "ec_manager_config": {
        # The pool of images has room for what vLLM's own manager admits.
        "encoder_cache_manager_cls": Refusal("encoder_cache_manager_cls in --ec-manager-config"),
    },
    "kernel_config": {
        "linear_backend": Refusal("choosing a kernel for linear layers (--linear-backend)", served=("auto",)),
        "linear_backend_per_quant": Refusal("linear_backend_per_quant in --kernel-config"),
        "moe_backend": Refusal("choosing a kernel for experts (--moe-backend)", served=("auto",)),
        "monokernel": Refusal("a model's own kernel for decoding (--monokernel)"),
    },
    "load_config": {
        # These take tensors as another process has laid them out, past our loading and its checks.
        "load_format": Refusal(
            "weights from another process (--load-format)",
            unserved=("ipc_cache", "model_share"),
        ),
        "release_weight_page_cache": Refusal("dropping a checkpoint's cached pages (--release-weight-page-cache)"),
    },
    "lora_config": {
        "default_mm_loras": Refusal("LoRA for images (--default-mm-loras)"),
        "enable_moe_shared_loras": Refusal("matrices that experts share (--enable-moe-shared-loras)"),
        "enable_tower_connector_lora": Refusal("LoRA for images (--enable-tower-connector-lora)"),
        "fully_sharded_loras": Refusal("fully sharded LoRA (--fully-sharded-loras)"),
        "specialize_active_lora": Refusal("graphs for each number of adapters (--specialize-active-lora)"),
    },
    "mamba_config": {
        "enable_stochastic_rounding": Refusal("rounding a state at random (--enable-mamba-cache-stochastic-rounding)"),
        "prefill_backend": Refusal("choosing a kernel for state layers (--mamba-prefill-backend)", served=("TRITON",)),
        "ssu_algorithm": Refusal("choosing a kernel for state layers (--mamba-ssu-algorithm)"),
    },
    "model_config": {
        "checkpoint_prepare_on_startup": Refusal("checkpoints of the process (--checkpoint-prepare-on-startup)"),
        "sleep_preserve_parameter_names": Refusal("keeping some weights in sleep (--sleep-preserve-parameter-names)"),
        "enable_cumem_allocator": Refusal("CUDA's allocator (--enable-cumem-allocator)"),
        "enable_return_routed_experts": _ROUTED_EXPERTS,
        "enable_trace_replay": Refusal("trace replay (--enable-trace-replay)"),
        "masked_token_ids": Refusal("masking tokens for all requests (--masked-token-ids)"),
        "return_sampling_mask": Refusal("returning sampling masks (--return-sampling-mask)"),
        "use_fp64_gumbel": Refusal("float64 sampling noise (--use-fp64-gumbel)"),
    },
    "model_config.multimodal_config": {
        "mm_ipc_gpu_memory_gb": Refusal("device memory for the front end (--mm-ipc-gpu-memory-gb)"),
    },
    "observability_config": {
        "cudagraph_metrics": Refusal("CUDA graph metrics (--cudagraph-metrics)"),
        "enable_layerwise_nvtx_tracing": Refusal("NVTX ranges (--enable-layerwise-nvtx-tracing)"),
    },
    "offload_config.prefetch": {
        "offload_group_size": Refusal("weight offloading (--offload-group-size)"),
    },
    "offload_config.uva": {
        "cpu_offload_gb": Refusal("weight offloading (--cpu-offload-gb)"),
    },
    "parallel_config": {
        "decode_context_parallel_size": Refusal("context parallel (--decode-context-parallel-size)", served=(1,)),
        "enable_dbo": Refusal("micro-batching (--enable-dbo)"),
        "enable_eplb": Refusal("expert load balancing (--enable-eplb)"),
        "enable_fault_tolerance": Refusal("recovering from faults (--enable-fault-tolerance)"),
        "enable_hc_sp": Refusal("sequence parallel (--enable-hc-sp)"),
        "enable_shm_tensor_arena": Refusal("images in shared memory (--enable-shm-tensor-arena)"),
        "expert_placement_strategy": Refusal(
            "round-robin expert placement (--expert-placement-strategy)", served=("linear",)
        ),
        "prefill_context_parallel_size": Refusal("context parallel (--prefill-context-parallel-size)", served=(1,)),
        "ubatch_size": Refusal("micro-batching (--ubatch-size)", served=(0, 1)),
    },
    "profiler_config": {
        "detailed_trace_annotation": Refusal("detailed_trace_annotation in --profiler-config"),
        "profiler": Refusal("profilers other than torch (--profiler-config)", served=(None, "torch")),
        "torch_profiler_activities": Refusal(
            "torch_profiler_activities other than CPU in --profiler-config", served=(None, ["CPU"])
        ),
    },
    "scheduler_config": {
        # The host allows for the rejected drafts of one step, and a card holds memory for each step that is queued.
        "async_scheduling_depth": Refusal("more than two steps in flight (--async-scheduling-depth)", served=(2,)),
    },
    "speculative_config": {
        **{
            name: Refusal(f"{name} in --speculative-config")
            for name in (
                "attention_backend",
                "custom_method",
                "disable_padded_drafter_batch",
                "draft_lm_head_quantization",
                "enable_adaptive_verification",
                "enforce_eager",
                "kv_cache_dtype",
                "moe_backend",
                "num_speculative_tokens_per_batch_size",
                "parallel_drafting",
                "prefill_context_kv_only",
                "prefill_skip_draft_verification",
                "speculator_options",
                "use_heterogeneous_vocab",
                "use_local_argmax_reduction",
            )
        },
        "draft_temperature_scale": Refusal("draft_temperature_scale in --speculative-config", served=(None,)),
    },
}

VARIABLES = {
    "VLLM_BATCH_INVARIANT": "batch invariance",
    "VLLM_COMPUTE_NANS_IN_LOGITS": "counting NaN logits",
    "VLLM_RAISE_ON_LOGIT_NANS": "failing on NaN logits",
    "VLLM_USE_HW_AGNOSTIC": "vLLM's hardware-agnostic layers",  # no adopter knows their types
    "VLLM_USE_RUST_FRONTEND": "the Rust front end",  # it would pass by our checks of requests
}


def refused_fields(config: "VllmConfig") -> list[str]:
    """Names the refused features that are asked for. What this version of vLLM lacks is passed over."""
    asked = []
    for path, refusals in FIELDS.items():
        owner = owner_at(config, path)
        for name, refusal in refusals.items():
            if hasattr(owner, name) and refusal.applies_to(getattr(owner, name)):
                asked.append(refusal.feature)
    for name, feature in VARIABLES.items():
        if getattr(vllm.envs, name, False):
            asked.append(f"{feature} ({name})")

    # The runner is sized for the batched tokens, and vLLM 0.26.0 would schedule more.
    scheduler = config.scheduler_config
    if (scheduler.max_num_scheduled_tokens or 0) > scheduler.max_num_batched_tokens:
        asked.append("--max-num-scheduled-tokens above --max-num-batched-tokens")
    return asked


def owner_at(config: "VllmConfig", path: str) -> object:
    """Gives None if that part of the config is off, or if this version of vLLM lacks it."""
    owner: object = config
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name, None)
    return owner
