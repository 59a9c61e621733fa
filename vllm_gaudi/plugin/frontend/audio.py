"""Checks an audio file before it is decoded, and its samples afterwards."""

import io

import numpy as np

from vllm_gaudi.plugin.frontend import limits

# FFmpeg also reads playlists, which would have it open other files and addresses.
_FORMATS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff"
_MICROSECONDS = 10**6
_CODECS_PADDING = 0.25  # seconds, by which AAC and MP3 may lengthen a clip


def check_header(data: bytes) -> None:
    """vLLM gives the client the words of a ValueError, and of no other error."""
    import av

    try:
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": _FORMATS}) as file:
            stream = file.streams.audio[0]
            rate = stream.rate
            samples = (file.duration or 0) * rate * stream.channels // _MICROSECONDS
    except Exception:
        raise ValueError("The file must be audio in WAV, FLAC, MP3, OGG, MP4, WebM, AAC or AIFF.") from None
    if rate > limits.MAX_AUDIO_RATE:
        raise ValueError(f"The file may have at most {limits.MAX_AUDIO_RATE} samples a second.")
    _require_few(samples)


def _require_few(samples: int) -> None:
    if samples > limits.MAX_AUDIO_SAMPLES:
        raise ValueError(f"The file may hold at most {limits.MAX_AUDIO_SAMPLES} samples in all its channels.")


def decode(file: io.BytesIO, rate: int | None, most_seconds: float) -> tuple[np.ndarray, int]:
    """Gives one channel from -1 to 1, by FFmpeg, at this rate or its own. A header may have understated the length."""
    import av

    pieces = [np.zeros(0, np.float32)]
    seconds = 0.0
    samples = 0
    with av.open(file, "r") as container:
        rate = rate or container.streams.audio[0].rate
        resampler = av.AudioResampler("fltp", "mono", rate)
        for frame in container.decode(audio=0):
            seconds += frame.samples / frame.sample_rate
            samples += frame.samples * len(frame.layout.channels)
            _require_few(samples)
            if seconds > most_seconds:
                raise ValueError(f"The file's duration may be at most {most_seconds} seconds.")
            pieces += [piece.to_ndarray()[0] for piece in resampler.resample(frame)]
    pieces += [piece.to_ndarray()[0] for piece in resampler.resample(None)]
    return np.concatenate(pieces), rate


def check_samples(samples: np.ndarray) -> None:
    if not samples.size:
        raise ValueError("The file holds no audio.")
    if not np.isfinite(samples).all():
        raise ValueError("The file holds samples that are not finite.")


def check_clip(samples: np.ndarray, rate: int, token_seconds: float, most_tokens: int) -> None:
    """This is for a clip in a prompt. The processor would drop what follows its most tokens."""
    if samples.ndim != 1:
        raise ValueError("Audio must be given as one channel.")
    check_samples(samples)
    if not token_seconds <= len(samples) / rate <= token_seconds * most_tokens + _CODECS_PADDING:
        raise ValueError(
            f"A clip of audio must last from {token_seconds:g} to {token_seconds * most_tokens:g} seconds."
        )
