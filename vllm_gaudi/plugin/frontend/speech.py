"""Checks an audio file before it is decoded, its samples afterwards, and the request that is made of them."""

import io

import numpy as np
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.engine import EngineCoreRequest

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.platform.speech import FEATURES, clip_shape

# FFmpeg also reads playlists, which would have it open other files and addresses.
_FORMATS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff"
_MICROSECONDS = 10**6
_NEVER = -100.0  # as a bias


def check_header(data: bytes) -> None:
    """vLLM gives the client the words of a ValueError, and of no other error."""
    import av

    try:
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": _FORMATS}) as file:
            stream = file.streams.audio[0]
            samples = (file.duration or 0) * stream.rate * stream.channels // _MICROSECONDS
    except Exception:
        raise ValueError("The file must be audio in WAV, FLAC, MP3, OGG, MP4, WebM, AAC or AIFF.") from None
    if samples > limits.MAX_AUDIO_SAMPLES:
        raise ValueError(f"The file may hold at most {limits.MAX_AUDIO_SAMPLES} samples in all its channels.")


def decode(file: io.BytesIO, rate: int, most_seconds: float) -> np.ndarray:
    """Gives one channel from -1 to 1, by FFmpeg. A header may have understated the length."""
    import av

    resampler = av.AudioResampler("fltp", "mono", rate)
    pieces = [np.zeros(0, np.float32)]
    seconds = 0.0
    with av.open(file, "r") as container:
        for frame in container.decode(audio=0):
            seconds += frame.samples / frame.sample_rate
            if seconds > most_seconds:
                raise ValueError(f"The file's duration may be at most {most_seconds} seconds.")
            pieces += [piece.to_ndarray()[0] for piece in resampler.resample(frame)]
    pieces += [piece.to_ndarray()[0] for piece in resampler.resample(None)]
    return np.concatenate(pieces)


def check_samples(samples: np.ndarray) -> None:
    if not samples.size:
        raise ValueError("The file holds no audio.")
    if not np.isfinite(samples).all():
        raise ValueError("The file holds samples that are not finite.")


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
