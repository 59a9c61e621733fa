"""Transcribing by the clock, on the CPU, against transformers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm import LLM, SamplingParams

from benchmarks.turns import median_seconds
from tests.support.speech import RATE, clip, whisper

START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def _files(count: int, seed: int) -> list[np.ndarray]:
    """Each has one to four sentences, so they take 4 to 18 seconds. No two are equally loud, so none is cached."""
    clips = [clip("river"), clip("call")]
    files = []
    for file, gain in enumerate(np.random.default_rng((count, seed)).uniform(0.8, 1, count).tolist()):
        files.append(gain * np.concatenate([clips[(file + place) % 2] for place in range(1 + (file + 1) % 4)]))
    return files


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
        work = [_files(count, seed) for seed in range(1 + rounds)]
        audio = sum(map(len, work[0])) / RATE
        speeds = {name: round(audio / seconds, 1) for name, seconds in median_seconds(runs, work).items()}
        figures[f"{count} at once"] = {**speeds, "ratio": round(speeds["vllm_gaudi"] / speeds["transformers"], 2)}
    return figures
