"""What speculation gives and costs by the clock, on the CPU, for one request at a time."""

import inspect
import statistics
import textwrap
import time
from collections import Counter
from typing import Any, NamedTuple

from vllm import LLM, SamplingParams

from benchmarks import clock
from benchmarks.__main__ import ROOT

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTERS: dict[str, dict[str, Any]] = {
    "ngram": {"method": "ngram_gpu", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    "135M": {"method": "draft_model", "num_speculative_tokens": 3, "model": clock.MODEL},
}
_COUNTERS = ("vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_accepted_tokens")


class Answer(NamedTuple):
    tokens: list[int]
    speed: float


def _tasks() -> dict[str, tuple[float, list[str]]]:
    """For each kind, a temperature and some requests."""
    licence = " ".join((ROOT / "LICENSE").read_text().split())
    grant = licence[licence.index("Subject to the terms") : licence.index("3. Grant of Patent")]
    warranty = licence[licence.index("Unless required by") : licence.index("8. Limitation of")]
    code = inspect.getsource(textwrap.fill)
    edits = [
        f"Copy this text exactly, but write 'Author' for 'Contributor':\n\n{grant}",
        f"Copy this text exactly, but write 'Software' for 'Work':\n\n{warranty}",
        f"Copy this function exactly, but rename the variable w to wrapper:\n\n{code}",
    ]
    free = ["Write a story about a lighthouse keeper.", "Explain why the sky is blue.", "How do I bake bread?"]
    return {"edits": (0, edits), "free text": (0, free), "free text at temperature 1": (1, free)}


def race() -> dict[str, Any]:
    """Tokens per second, prefill included. The engines take turns; a ratio is the median over the requests."""
    options = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 1 << 28, "disable_log_stats": False}
    engines = {"plain": LLM(TARGET, **options)}
    for name, asked in DRAFTERS.items():
        engines[name] = LLM(TARGET, speculative_config=asked, async_scheduling=True, **options)
    for llm in engines.values():
        _answer(llm, "Hello", 0)

    results = {}
    for task, (temperature, texts) in _tasks().items():
        before = {name: _drafts(engines[name]) for name in DRAFTERS}
        turns = [{name: _answer(llm, text, temperature) for name, llm in engines.items()} for text in texts]
        results[task] = {
            "without": round(statistics.median(turn["plain"].speed for turn in turns), 1),
            **{name: _compare(turns, name, _drafts(engines[name]) - before[name]) for name in DRAFTERS},
        }
    return results


def _compare(turns: list[dict[str, Answer]], name: str, counts: Counter[str]) -> dict[str, Any]:
    drafted, accepted = (counts[counter] for counter in _COUNTERS)
    ratios = [round(turn[name].speed / turn["plain"].speed, 2) for turn in turns]
    return {
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "accepted": round(accepted / max(drafted, 1), 2),
        "same_tokens": all(turn[name].tokens == turn["plain"].tokens for turn in turns),
    }


def _answer(llm: LLM, text: str, temperature: float) -> Answer:
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=128)
    started = time.perf_counter()
    (result,) = llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)
    tokens = list(result.outputs[0].token_ids)
    return Answer(tokens, len(tokens) / (time.perf_counter() - started))


def _drafts(llm: LLM) -> Counter[str]:
    return Counter({metric.name: metric.value for metric in llm.get_metrics() if metric.name in _COUNTERS})
