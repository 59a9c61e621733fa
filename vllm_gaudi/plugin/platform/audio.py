"""Defines which models take audio in a chat here."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from vllm_gaudi.plugin.platform.media import allows

if TYPE_CHECKING:
    from vllm.config import ModelConfig

AUDIO_FRAMES = "input_features_padded"  # among a clip's inputs
NO_AUDIO_EXTRA = "without vLLM's audio extra (use pip to install av, soundfile, soxr and scipy)"
_SIGNS = ("subsampling_conv_channels", "attention_chunk_size")


def has_audio_extra() -> bool:
    return all(map(find_spec, ("av", "soundfile", "soxr")))


def has_masked_audio_tower(model: ModelConfig) -> bool:
    """These are the signs of Gemma 4's kind. It is served beside images, which must not be seen both ways."""
    audio = getattr(model.hf_config, "audio_config", None)
    return all(hasattr(audio, sign) for sign in _SIGNS) and allows(model, "image") and not model.is_mm_prefix_lm
