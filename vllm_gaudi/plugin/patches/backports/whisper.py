"""Gives Whisper a request's `prompt` as it was trained to take it, and each later clip's timestamps its true start.

0.26.0 marks that text with a token that does not exist, and puts a second start token before it. It takes each clip for
30 seconds long, though it cuts them up to a second earlier.
"""

from typing import Any

import numpy as np

from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.patches.patch import Original, patch

_PACKAGE = "vllm.entrypoints.speech_to_text"
_WRONG_MARK = "<|prev|>"


def _parse(original: Original, *args: Any) -> object:
    decoder = args[-1]["decoder_prompt"]
    if decoder["prompt"].startswith(_WRONG_MARK):
        decoder["prompt"] = f"<|startofprev|> {decoder['prompt'].removeprefix(_WRONG_MARK).lstrip()}"
    return original(*args)


plain_prompt = patch(f"{_PACKAGE}.base.serving:parse_model_prompt")(_parse)
verbose_prompt = patch(f"{_PACKAGE}.base.serving:parse_enc_dec_prompt")(_parse)


@patch("vllm.inputs.engine:_prepare_decoder_input_ids_for_generation")
def add_start(original: Original, ids: list[int], start: int) -> object:
    return ids if start in ids else original(ids, start)


def _note_length(original: Original, request: object, *, audio: np.ndarray, **others: object) -> object:
    _clip_lengths(request).append(audio.shape[-1])
    return original(request, audio=audio, **others)


transcribed = patch(f"{_PACKAGE}.transcription.protocol:TranscriptionRequest.build_stt_params")(_note_length)
translated = patch(f"{_PACKAGE}.translation.protocol:TranslationRequest.build_stt_params")(_note_length)


@patch(f"{_PACKAGE}.base.serving:SpeechToTextBaseServing._get_verbose_segments")
def get_segments(original: Original, serving: Any, *, request: object, start_time: float, **others: object) -> object:
    config = serving.asr_config
    earlier = _clip_lengths(request)[: round(start_time / config.max_audio_clip_s)]
    start = sum(earlier) / config.sample_rate
    segments = original(serving, request=request, start_time=int(start), **others)  # `seek` takes no fraction
    for segment in segments:
        segment.start += start % 1
        segment.end += start % 1
    return segments


def _clip_lengths(request: object) -> list[int]:
    return companion(request, "clip_lengths", list)
