"""Gives a 400 for audio that is a playlist, too large once decoded, empty or not finite, or too long for a prompt.

Both versions hand any bytes to FFmpeg, transcribe a file without samples, and cut a prompt's clip short. 0.26.0 also
takes the other two. What FFmpeg decodes at the model's own rate, both leave as integers, with the channels interleaved.
"""

import io
from pathlib import Path
from typing import Any

import numpy as np
from vllm.multimodal.audio import resample_audio_soxr
from vllm.multimodal.media import AudioMediaIO
from vllm.multimodal.processing import ProcessorInputs

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.audio import check_clip, check_header, check_samples, decode
from vllm_gaudi.plugin.frontend.media_budget import budget_of_reader
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.audio import has_audio_extra, has_masked_audio_tower

Audio = tuple[np.ndarray, float]  # samples and their rate
_USUAL_RATE = 16000  # to which a slower one is raised


@patch("vllm.entrypoints.speech_to_text.base.serving:load_audio")
def load_speech(original: Original, file: io.BytesIO, **options: object) -> Audio:
    check_header(file.getvalue())
    samples, rate = original(file, **options)
    check_samples(samples)
    return samples, rate


@patch("vllm.multimodal.media:AudioMediaIO.load_bytes")
def load_clip(original: Original, reader: AudioMediaIO, data: bytes) -> Audio:
    """Offline and for pooling, vLLM reads a file before it asks whether the model takes its kind."""
    if not has_audio_extra():
        raise refusal("audio", "cannot be read by this server, which lacks vLLM's audio extra")
    budget = budget_of_reader(reader)
    budget.spend_samples(0)  # an earlier clip may have spent all
    check_header(data)
    vars(reader)["audio_backend"] = None  # one that is named would pass by `load_by_ffmpeg`
    samples, rate = original(reader, data)
    check_samples(samples)
    budget.spend_samples(int(len(samples) * max(1, _USUAL_RATE / rate)))
    return samples, rate


@patch("vllm.multimodal.media:AudioMediaIO.load_file")
def load_local_clip(original: Original, reader: AudioMediaIO, path: Path) -> Audio:
    if path.stat().st_size > limits.MAX_FETCHED_BYTES:
        raise refusal("url", f"may give at most {limits.MAX_FETCHED_BYTES} bytes")
    return reader.load_bytes(path.read_bytes())


@patch("vllm.multimodal.media.audio:load_audio_pyav")
def load_by_ffmpeg(
    original: Original, file: io.BytesIO, *, sr: int | None, max_duration_s: float, **others: object
) -> Audio:
    return decode(file, sr, max_duration_s)


@patch("vllm.multimodal.audio:resample_audio_torchaudio", on_0_26=False)
def resample(original: Original, samples: np.ndarray, *, orig_sr: float, target_sr: float) -> np.ndarray:
    """torchaudio is in neither vLLM's audio extra nor Gaudi's software."""
    return resample_audio_soxr(samples, orig_sr=orig_sr, target_sr=target_sr)


@patch("vllm.multimodal.processing:BaseMultiModalProcessor.apply")
def check_clips(original: Original, processor: Any, inputs: ProcessorInputs, *args: object, **kwargs: object) -> object:
    if "audio" in inputs.mm_data_items and has_masked_audio_tower(processor.info.ctx.model_config):
        own = processor.info.get_hf_processor()
        rate = own.feature_extractor.sampling_rate
        for clip in inputs.mm_data_items["audio"].get_all():
            if clip is not None:  # or a uuid stands for it
                check_clip(np.asarray(clip), rate, own.audio_ms_per_token / 1000, own.audio_seq_length)
    return original(processor, inputs, *args, **kwargs)
