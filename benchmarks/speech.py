"""Transcribing by the clock, on the CPU, against transformers."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams

from tests.support.speech import RATE, clip, whisper

START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def _files(count: int) -> list[np.ndarray]:
    """Each has one to four sentences, so they take 4 to 18 seconds."""
    clips = [clip("river"), clip("call")]
    return [np.concatenate([clips[(file + place) % 2] for place in range(1 + (file + 1) % 4)]) for file in range(count)]


def race(rounds: int = 3) -> dict[str, Any]:
    """Seconds of audio a second, from samples to tokens. The two take turns; the figures are medians."""
    folder, judge = whisper()
    llm = LLM(folder, dtype="float32")

    def ours(files: list[np.ndarray]) -> object:
        heard = [{"prompt": "", "multi_modal_data": {"audio": (samples, RATE)}} for samples in files]
        prompts = [{"encoder_prompt": each, "decoder_prompt": START} for each in heard]
        return llm.generate(prompts, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)

    def theirs(files: list[np.ndarray]) -> object:
        return judge.model.generate(judge.features(files), language="en", max_new_tokens=200)

    runs: dict[str, Callable[[list[np.ndarray]], object]] = {"vllm_gaudi": ours, "transformers": theirs}
    figures = {}
    for count in (1, 8):
        files = _files(count)
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(1 + rounds):  # the first is not counted
            for name, run in runs.items():
                started = time.perf_counter()
                run(files)
                seconds[name].append(time.perf_counter() - started)
        audio = sum(map(len, files)) / RATE
        speeds = {name: round(audio / statistics.median(each[1:]), 1) for name, each in seconds.items()}
        figures[f"{count} at once"] = {**speeds, "ratio": round(speeds["vllm_gaudi"] / speeds["transformers"], 2)}
    return figures
