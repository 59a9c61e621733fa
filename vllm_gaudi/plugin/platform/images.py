"""Defines what a multimodal model may be asked for. Of all media, only images are served."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_OTHER_MEDIA = ("video", "audio")
_UNSUPPORTED_FLAGS = (
    *("enable_mm_embeds", "mm_encoder_only", "mm_encoder_attn_backend", "mm_encoder_attn_dtype"),
    *("skip_mm_profiling", "video_pruning_rate"),
)
TEXT_ALONE = "(pass --language-model-only to serve the text model)"
COMPLEX_TOWER = f"a tower that computes with complex numbers, on a card {TEXT_ALONE}"


def turn_off_other_media(model_config: ModelConfig) -> None:
    """vLLM then builds no tower for them, and answers a request that has one with a 400."""
    from vllm.config.multimodal import AudioDummyOptions, VideoDummyOptions

    if media := model_config.multimodal_config:
        media.limit_per_prompt.setdefault("video", VideoDummyOptions(count=0, num_frames=None, width=None, height=None))
        media.limit_per_prompt.setdefault("audio", AudioDummyOptions(count=0, length=None))


def takes_media(model_config: ModelConfig) -> bool:
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if model_config.multimodal_config is None or model_config.multimodal_config.language_model_only:
        return False
    return any(MULTIMODAL_REGISTRY.get_processing_info(model_config).allowed_mm_limits.values())


def runs_in_transformers_code(model_config: ModelConfig) -> bool:
    """Goes by the class that vLLM has chosen, which it also does for some architectures that it lists as its own."""
    return model_config._model_info.architecture.startswith("Transformers")


def unsupported_media(config: VllmConfig) -> dict[str, object]:
    model = config.model_config
    media = model.get_multimodal_config()
    asked = {
        f"{name} input (--limit-mm-per-prompt) (set its count to 0)": media.get_limit_per_prompt(name)
        for name in _OTHER_MEDIA
    }
    if not media.get_limit_per_prompt("image"):
        return {**asked, "--enable-mm-embeds": media.enable_mm_embeds}
    return {
        **asked,
        **{f"--{name.replace('_', '-')}": getattr(media, name) for name in _UNSUPPORTED_FLAGS},
        "images in shared memory (--mm-processor-cache-type, --mm-tensor-ipc)": media.mm_processor_cache_type != "lru"
        or media.mm_tensor_ipc != "direct_rpc",
        f"images in transformers' own code {TEXT_ALONE}": runs_in_transformers_code(model),
        f"images with four-axis positions {TEXT_ALONE}": getattr(model, "uses_xdrope_dim", 0),
    }
