"""Says which kinds of media the flags let a prompt hold."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def allows(model_config: ModelConfig, modality: str) -> bool:
    media = model_config.multimodal_config
    return media is not None and media.get_limit_per_prompt(modality) > 0
