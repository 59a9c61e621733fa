"""Lists features that the runner does not have, refused by name before any weight loads."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING

import vllm.envs

from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.platform.connectors import EXTERNAL_LAUNCHER, unsupported_connectors
from vllm_gaudi.plugin.platform.images import TEXT_ALONE, runs_in_transformers_code, unsupported_media
from vllm_gaudi.plugin.platform.media import allows
from vllm_gaudi.plugin.platform.refused_fields import refused_fields
from vllm_gaudi.plugin.platform.speculation import unsupported_speculation
from vllm_gaudi.plugin.platform.speech import transcribes, unsupported_with_speech

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def refuse_unsupported(config: "VllmConfig") -> None:
    model = config.model_config
    parallel = config.parallel_config
    in_transformers_code = runs_in_transformers_code(model)
    further = config.additional_config if isinstance(config.additional_config, dict) else {}
    chooses_state_kernel = config.mamba_config.backend.name != "TRITON" or further.get("gdn_prefill_backend")
    asked = {
        **(_of_lora(config) if config.lora_config else {}),
        **(_of_speculation(config) if config.speculative_config else {}),
        **(unsupported_media(config) if model.multimodal_config and not model.is_encoder_decoder else {}),
        **(unsupported_with_speech(config) if transcribes(model) else {}),
        **(_of_pooling(config) if model.runner_type == "pooling" else {}),
        "serving a drafter by itself (--runner)": model.runner_type == "draft",
        "multi-axis rotary positions in transformers' own code (--model-impl)": model.uses_mrope
        and in_transformers_code,
        "choosing how to sleep (--sleep-mode-backend)": model.sleep_mode_backend != "cumem",
        "encoder-decoder models other than Whisper's kind": model.is_encoder_decoder and not transcribes(model),
        "diffusion models": model.is_diffusion,
        "Mamba and other models without any attention": model.is_attention_free,
        "blocks of state (--mamba-block-size)": config.cache_config.mamba_block_size,
        "choosing a kernel for state layers (--mamba-backend, --gdn-prefill-backend)": chooses_state_kernel,
        "custom logits processors (--logits-processors)": model.logits_processors
        or entry_points(group="vllm.logits_processors"),
        **(_of_pipelines(config) if parallel.pipeline_parallel_size > 1 else {}),
        **(_of_shared_experts(config) if parallel.data_parallel_size > 1 and model.is_moe else {}),
        **unsupported_connectors(config),
        **dict.fromkeys(refused_fields(config), True),
    }
    refuse_any(asked)


def _of_speculation(config: "VllmConfig") -> dict[str, object]:
    return {f"{feature} (--speculative-config)": asked for feature, asked in unsupported_speculation(config).items()}


def _of_pooling(config: "VllmConfig") -> dict[str, object]:
    return {
        "late-interaction scoring": config.model_config.score_type == "late-interaction",
        "prompt embeddings for pooling models (--enable-prompt-embeds)": config.model_config.enable_prompt_embeds,
        "LoRA for pooling models (--enable-lora)": config.lora_config,
        "speculative decoding for pooling models (--speculative-config)": config.speculative_config,
    }


def _of_pipelines(config: "VllmConfig") -> dict[str, object]:
    model = config.model_config
    parallel = config.parallel_config
    executor = parallel.distributed_executor_backend
    beside = {
        "speculative decoding (--speculative-config)": config.speculative_config,
        "pooling": model.runner_type == "pooling",
        f"attention both ways within an image {TEXT_ALONE}": allows(model, "image") and model.is_mm_prefix_lm,
        "layers that share a cache": getattr(model.hf_text_config, "num_kv_shared_layers", 0),
        "data parallel (--data-parallel-size)": parallel.data_parallel_size > 1,
        EXTERNAL_LAUNCHER: executor == "external_launcher",
        "Ray's compiled graphs (VLLM_USE_RAY_V2_EXECUTOR_BACKEND)": executor == "ray"
        and not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True),
    }
    return {f"pipeline parallel (--pipeline-parallel-size) with {feature}": asked for feature, asked in beside.items()}


def _of_shared_experts(config: "VllmConfig") -> dict[str, object]:
    parallel = config.parallel_config
    settings = current_settings()
    beside = {
        f"the --all2all-backend {parallel.all2all_backend}": parallel.all2all_backend != "allgather_reducescatter",
        "VLLM_GAUDI_EXPERT_ADAPTERS": config.lora_config and settings.expert_adapters,
        EXTERNAL_LAUNCHER: parallel.distributed_executor_backend == "external_launcher",
        "--enable-elastic-ep": parallel.enable_elastic_ep,
    }
    return {
        f"data parallel for MoE models (--data-parallel-size) with {feature}": asked
        for feature, asked in beside.items()
    }


def _of_lora(config: "VllmConfig") -> dict[str, object]:
    lora = present(config.lora_config)
    return {"adapters in another type than the model's (--lora-dtype)": lora.lora_dtype != config.model_config.dtype}
