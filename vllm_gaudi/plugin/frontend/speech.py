"""Checks a request to a speech model."""

from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.engine import EngineCoreRequest

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.platform.speech import FEATURES, clip_shape

_NEVER = -100.0  # as a bias


def settle_speech(request: EngineCoreRequest, model: ModelConfig) -> None:
    """Without a clip of its own, a request would attend to that of its row's last one."""
    clips = [audio.data[FEATURES].data for audio in request.mm_features or () if audio.data]
    if len(clips) != 1 or not isinstance(clips[0], Tensor) or clips[0].shape != clip_shape(model):
        raise refusal("prompt", "must have one clip of audio")
    if not clips[0].isfinite().all():
        raise refusal("prompt", "has audio that is too loud, or not finite")

    # The checkpoint names tokens that stand for noises or markup, which transformers and OpenAI's code never pick.
    saved = companion(model, "generation_config", model.try_get_generation_config)
    params = present(request.sampling_params)
    params.logit_bias = {**dict.fromkeys(saved.get("suppress_tokens") or (), _NEVER), **(params.logit_bias or {})}
