"""What speculation gives and costs by the clock, on the CPU, for one request at a time."""

import inspect
import statistics
import textwrap
import time
from collections import Counter
from typing import Any

from vllm import LLM, SamplingParams

from benchmarks import clock
from benchmarks.__main__ import ROOT

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTERS: dict[str, dict[str, Any]] = {
    "ngram": {"method": "ngram_gpu", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    "135M": {"method": "draft_model", "num_speculative_tokens": 3, "model": clock.MODEL},
}
_COUNTERS = ("vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_accepted_tokens")


def _tasks() -> dict[str, tuple[float, list[tuple[str, str]]]]:
    """For each kind, a temperature and some requests. A copy is begun for the model, which might else not copy."""
    licence = " ".join((ROOT / "LICENSE").read_text().split())
    grant = licence[licence.index("Subject to the terms") : licence.index("3. Grant of Patent")]
    warranty = licence[licence.index("Unless required by") : licence.index("8. Limitation of")]
    code = inspect.getsource(textwrap.fill)
    edits = [
        (f"Copy this text exactly, but write 'Author' for 'Contributor':\n\n{grant}", "Subject to"),
        (f"Copy this text exactly, but write 'Software' for 'Work':\n\n{warranty}", "Unless required"),
        (f"Copy this function exactly, but rename the variable w to wrapper:\n\n{code}", "def fill"),
    ]
    questions = ["Write a story about a lighthouse keeper.", "Explain why the sky is blue.", "How do I bake bread?"]
    free = [(question, "") for question in questions]
    return {"edits": (0, edits), "free text": (0, free), "free text at temperature 1": (1, free)}


def race(drafter: str) -> dict[str, Any]:
    """Tokens per second, prefill included. The two engines take turns; the ratio is the median over the requests."""
    options = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 1 << 28, "disable_log_stats": False}
    plain = LLM(TARGET, **options)
    speculating = LLM(TARGET, speculative_config=DRAFTERS[drafter], async_scheduling=True, **options)
    for llm in (plain, speculating):
        _answer(llm, ("Hello", ""), 0)

    results = {}
    for task, (temperature, texts) in _tasks().items():
        before = _drafts(speculating)
        pairs = [(_answer(plain, text, temperature), _answer(speculating, text, temperature)) for text in texts]
        drafted, accepted = ((_drafts(speculating) - before)[name] for name in _COUNTERS)
        ratios = [faster / speed for (_, speed), (_, faster) in pairs]
        results[task] = {
            "without": round(statistics.median(speed for (_, speed), _ in pairs), 1),
            "ratio": round(statistics.median(ratios), 2),
            "ratios": [round(ratio, 2) for ratio in ratios],
            "accepted": round(accepted / max(drafted, 1), 2),
            "tokens": [len(tokens) for (tokens, _), _ in pairs],
            "same_tokens": all(tokens == theirs for (tokens, _), (theirs, _) in pairs),
        }
    return results


def _answer(llm: LLM, text: tuple[str, str], temperature: float) -> tuple[list[int], float]:
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=128)
    request, begun = text
    chat = [{"role": "user", "content": request}]
    prompt = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    started = time.perf_counter()
    (result,) = llm.generate(prompt + begun, params, use_tqdm=False)
    tokens = list(result.outputs[0].token_ids)
    return tokens, len(tokens) / (time.perf_counter() - started)


def _drafts(llm: LLM) -> Counter[str]:
    return Counter({metric.name: metric.value for metric in llm.get_metrics() if metric.name in _COUNTERS})
