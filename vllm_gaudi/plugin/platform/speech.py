"""Defines which models transcribe speech here, and what they cannot be paired with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gaudi.plugin.platform.audio import NO_AUDIO_EXTRA, has_audio_extra
from vllm_gaudi.plugin.platform.connectors import connector_of
from vllm_gaudi.plugin.platform.media import allows

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

FEATURES = "input_features"  # among a clip's inputs
_FRAMES_OF_A_STATE = 2
_SIZES = ("num_mel_bins", "max_source_positions", "max_target_positions")


def transcribes(model: ModelConfig) -> bool:
    """These are the signs of an encoder whose clips have one length, as Whisper's do."""
    return model.is_encoder_decoder and all(hasattr(model.hf_config, size) for size in _SIZES)


def clip_shape(model: ModelConfig) -> tuple[int, int]:
    return model.hf_config.num_mel_bins, _FRAMES_OF_A_STATE * model.hf_config.max_source_positions


def unsupported_with_speech(config: VllmConfig) -> dict[str, object]:
    model = config.model_config
    media = model.get_multimodal_config()
    beside = {
        "no audio (--language-model-only, --limit-mm-per-prompt)": not allows(model, "audio"),
        "embeddings for its input (--enable-mm-embeds)": media.enable_mm_embeds,
        "options for its processor (--mm-processor-kwargs)": media.mm_processor_kwargs,
        "pooling (--runner)": model.runner_type == "pooling",
        "LoRA (--enable-lora)": config.lora_config,
        "speculative decoding (--speculative-config)": config.speculative_config,
        "pipeline parallel (--pipeline-parallel-size)": config.parallel_config.pipeline_parallel_size > 1,
        "an FP8 cache (--kv-cache-dtype)": config.cache_config.cache_dtype.startswith("fp8"),
        "a KV connector (--kv-transfer-config, --kv-offloading-size)": config.kv_transfer_config
        or connector_of(config),
        "a prefix cache (--enable-prefix-caching)": config.cache_config.enable_prefix_caching,
        "sleep (--enable-sleep-mode)": model.enable_sleep_mode,
    }
    is_english_only = model.try_get_generation_config().get("is_multilingual") is False
    return {
        "Whisper for English alone, whose prompt vLLM gets wrong (use a checkpoint without .en)": is_english_only,
        f"speech {NO_AUDIO_EXTRA}": not has_audio_extra(),
        **{f"a speech model with {feature}": asked for feature, asked in beside.items()},
    }
