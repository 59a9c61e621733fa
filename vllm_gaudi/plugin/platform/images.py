"""Defines what a multimodal model may be asked for. Images are served, and in some models video or audio."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gaudi.plugin.platform.audio import NO_AUDIO_EXTRA, has_audio_extra, has_masked_audio_tower
from vllm_gaudi.plugin.platform.media import allows

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

VIDEO_GRID = "video_grid_thw"  # among a video's inputs: its frames, and the patches of each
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
        if not takes_frames_as_images(model_config):
            no_video = VideoDummyOptions(count=0, num_frames=None, width=None, height=None)
            media.limit_per_prompt.setdefault("video", no_video)
        if not (takes_clips(model_config) and has_audio_extra()):
            media.limit_per_prompt.setdefault("audio", AudioDummyOptions(count=0, length=None))


def takes_frames_as_images(model_config: ModelConfig) -> bool:
    """These are the signs of the Qwen-VL line. Other towers mix a video's frames, or give it positions of their own.

    Some of those borrow the line's config, in code that comes with the checkpoint.
    """
    from vllm_gaudi.plugin.compat import vllm_version

    config = model_config.hf_config
    vision = getattr(config, "vision_config", None)
    has_tokens = hasattr(config, "video_token_id") and hasattr(config, "vision_start_token_id")
    has_frames = hasattr(vision, "temporal_patch_size") and not hasattr(config, "auto_map")
    knows_times = vllm_version.gives_videos_their_rate or not hasattr(vision, "tokens_per_second")
    takes_images = allows(model_config, "image")
    return has_tokens and has_frames and knows_times and takes_images and not runs_in_transformers_code(model_config)


def takes_clips(model_config: ModelConfig) -> bool:
    return has_masked_audio_tower(model_config) and not runs_in_transformers_code(model_config)


def takes_media(model_config: ModelConfig) -> bool:
    from vllm.multimodal import MULTIMODAL_REGISTRY

    if model_config.multimodal_config is None or model_config.multimodal_config.language_model_only:
        return False
    if model_config.is_encoder_decoder:  # whose media take no token's place
        return False
    return any(MULTIMODAL_REGISTRY.get_processing_info(model_config).allowed_mm_limits.values())


def runs_in_transformers_code(model_config: ModelConfig) -> bool:
    """Goes by the class that vLLM has chosen, which it also does for some architectures that it lists as its own."""
    return model_config._model_info.architecture.startswith("Transformers")


def unsupported_media(config: VllmConfig) -> dict[str, object]:
    model = config.model_config
    media = model.get_multimodal_config()
    to_zero = "(--limit-mm-per-prompt) (set its count to 0)"
    has_other_video = allows(model, "video") and not takes_frames_as_images(model)
    has_audio = allows(model, "audio")
    asked = {
        f"video input, other than beside images in the Qwen-VL line {to_zero}": has_other_video,
        f"audio input, other than beside images in Gemma 4's kind {to_zero}": has_audio and not takes_clips(model),
        f"audio input {NO_AUDIO_EXTRA}": has_audio and takes_clips(model) and not has_audio_extra(),
    }
    if not allows(model, "image"):
        return {**asked, "--enable-mm-embeds": media.enable_mm_embeds}
    in_some_layers = getattr(model.hf_text_config, "use_bidirectional_attention", None) == "vision"
    return {
        **asked,
        **{f"--{name.replace('_', '-')}": getattr(media, name) for name in _UNSUPPORTED_FLAGS},
        "images in shared memory (--mm-processor-cache-type, --mm-tensor-ipc)": media.mm_processor_cache_type != "lru"
        or media.mm_tensor_ipc != "direct_rpc",
        f"images that only some layers see both ways, in transformers' own code {TEXT_ALONE}": in_some_layers
        and runs_in_transformers_code(model),
        f"images with four-axis positions {TEXT_ALONE}": getattr(model, "uses_xdrope_dim", 0),
    }
