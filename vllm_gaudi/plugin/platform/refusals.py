"""Lists features that the runner does not have, refused by name before any weight loads."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING

import vllm.envs

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.platform.images import TEXT_ALONE, runs_in_transformers_code, unsupported_media
from vllm_gaudi.plugin.platform.speculation import unsupported_speculation

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def refuse_unsupported(config: "VllmConfig") -> None:
    model = config.model_config
    parallel = config.parallel_config
    cache = config.cache_config
    in_transformers_code = runs_in_transformers_code(model)
    offload = config.offload_config
    further = config.additional_config if isinstance(config.additional_config, dict) else {}
    chooses_state_kernel = config.mamba_config.backend.name != "TRITON" or further.get("gdn_prefill_backend")
    asked = {
        **(_of_lora(config) if config.lora_config else {}),
        **(unsupported_speculation(config) if config.speculative_config else {}),
        **(unsupported_media(config) if model.multimodal_config else {}),
        **(_of_pooling(config) if model.runner_type == "pooling" else {}),
        "serving a drafter by itself (--runner draft)": model.runner_type == "draft",
        "multi-axis rotary positions in transformers' own code": model.uses_mrope and in_transformers_code,
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "Mamba and other models without any attention": model.is_attention_free,
        "skipping layers that share a cache (--kv-sharing-fast-prefill)": cache.kv_sharing_fast_prefill,
        "blocks of state (--mamba-block-size)": vllm_version.asks_for_state_blocks(config),
        "choosing a kernel for state layers (--mamba-backend, --gdn-prefill-backend)": chooses_state_kernel,
        "prompt embeddings (--enable-prompt-embeds)": model.enable_prompt_embeds,
        "custom logits processors (--logits-processors)": model.logits_processors
        or entry_points(group="vllm.logits_processors"),
        "sleep mode (--enable-sleep-mode)": model.enable_sleep_mode,
        **(_of_pipelines(config) if parallel.pipeline_parallel_size > 1 else {}),
        "context parallel": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "data parallel for MoE models (--data-parallel-size)": parallel.data_parallel_size > 1 and model.is_moe,
        "expert load balancing (--enable-eplb)": parallel.enable_eplb,
        "round-robin expert placement": parallel.expert_placement_strategy != "linear",
        "micro-batching (--enable-dbo)": parallel.use_ubatching,
        "KV connectors (--kv-transfer-config)": config.kv_transfer_config or cache.kv_offloading_size,
        "encoder cache connectors (--ec-transfer-config)": config.ec_transfer_config,
        "weight transfer (--weight-transfer-config)": config.weight_transfer_config,
        "weight offloading (--cpu-offload-gb)": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "choosing an attention backend (--attention-backend)": config.attention_config.backend,
        "CUDA graph metrics (--cudagraph-metrics)": config.observability_config.cudagraph_metrics,
        "profilers other than torch (--profiler-config)": config.profiler_config.profiler not in (None, "torch"),
        "counting NaN logits (VLLM_COMPUTE_NANS_IN_LOGITS)": vllm.envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        "batch invariance (VLLM_BATCH_INVARIANT)": vllm.envs.VLLM_BATCH_INVARIANT,
        "float64 sampling noise (--use-fp64-gumbel)": model.use_fp64_gumbel,
        **vllm_version.unsupported_features(config),
    }
    refuse_any(asked)


def _of_pooling(config: "VllmConfig") -> dict[str, object]:
    return {
        "late-interaction scoring": config.model_config.score_type == "late-interaction",
        "LoRA for pooling models": config.lora_config,
        "speculative decoding for pooling models": config.speculative_config,
    }


def _of_pipelines(config: "VllmConfig") -> dict[str, object]:
    model = config.model_config
    parallel = config.parallel_config
    executor = parallel.distributed_executor_backend
    beside = {
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "pooling": model.runner_type == "pooling",
        f"images {TEXT_ALONE}": model.multimodal_config and model.multimodal_config.get_limit_per_prompt("image"),
        "layers that share a cache": getattr(model.hf_text_config, "num_kv_shared_layers", 0),
        "data parallel": parallel.data_parallel_size > 1,
        "an external launcher": executor == "external_launcher",
        "Ray's compiled graphs": executor == "ray" and not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True),
    }
    return {f"pipeline parallel with {feature}": asked for feature, asked in beside.items()}


def _of_lora(config: "VllmConfig") -> dict[str, object]:
    lora = present(config.lora_config)
    return {
        "fully sharded LoRA (--fully-sharded-loras)": lora.fully_sharded_loras,
        "adapters in another type than the model's (--lora-dtype)": lora.lora_dtype != config.model_config.dtype,
        "LoRA for images (--default-mm-loras, --enable-tower-connector-lora)": lora.default_mm_loras
        or lora.enable_tower_connector_lora,
        "LoRA on experts": lora.enable_mixed_moe_lora_format or lora.enable_moe_shared_loras,
        "graphs for each number of adapters (--specialize-active-lora)": lora.specialize_active_lora,
    }
