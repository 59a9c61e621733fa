"""Gives a 400 for an audio file that is a playlist, too large once decoded, empty or not finite.

Both versions hand any bytes to FFmpeg, and transcribe a file without samples. 0.26.0 also takes the other two.
"""

import io

import numpy as np

from vllm_gaudi.plugin.frontend.speech import check_header, check_samples
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.entrypoints.speech_to_text.base.serving:load_audio")
def load_audio(original: Original, file: io.BytesIO, **options: object) -> tuple[np.ndarray, float]:
    check_header(file.getvalue())
    samples, rate = original(file, **options)
    check_samples(samples)
    return samples, rate
