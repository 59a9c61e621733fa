"""Gives a 400 for an audio file that is a playlist, too large once decoded, empty or not finite.

Both versions hand any bytes to FFmpeg, and transcribe a file without samples. 0.26.0 also takes the other two. What
FFmpeg decodes at the model's own rate, both leave as integers, with the channels interleaved.
"""

import io

import numpy as np

from vllm_gaudi.plugin.frontend.speech import check_header, check_samples, decode
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.entrypoints.speech_to_text.base.serving:load_audio")
def load_audio(original: Original, file: io.BytesIO, **options: object) -> tuple[np.ndarray, float]:
    check_header(file.getvalue())
    samples, rate = original(file, **options)
    check_samples(samples)
    return samples, rate


@patch("vllm.multimodal.media.audio:load_audio_pyav")
def load_by_ffmpeg(
    original: Original, file: io.BytesIO, *, sr: int, max_duration_s: float, **others: object
) -> tuple[np.ndarray, float]:
    return decode(file, sr, max_duration_s), sr
