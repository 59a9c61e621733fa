"""What is timed: the CPU's speed against transformers, a cold start, and the gating kernels."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vllm_gaudi.ops import Gating, Routing, select_gating

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 128
NEW_TOKENS = 64


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def throughput_of_full_precision() -> dict[str, Any]:
    """With a little noise on the published 16-bit weights, so that the plugin can keep no exact 16-bit copy."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for weight in model.parameters():
        weight.data *= 1 + 1e-4 * torch.randn_like(weight)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        return throughput(folder)


def throughput(model: str = MODEL, rounds: int = 3) -> dict[str, Any]:
    """Tokens per second, prefill included. The two take turns, on fresh prompts; the figures are medians."""
    from transformers import AutoModelForCausalLM
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    results = {}

    def race(batch: int, count: int) -> tuple[float, float]:
        ids = torch.randint(100, 40_000, (batch, PROMPT_TOKENS), generator=generator)
        prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
        return (
            _seconds(partial(llm.generate, prompts, params, use_tqdm=False)),
            _seconds(partial(theirs.generate, ids, attention_mask=torch.ones_like(ids), **options)),
        )

    race(1, 4)
    for batch in (1, 16):
        times = zip(*(race(batch, NEW_TOKENS) for _ in range(rounds)), strict=True)
        ours, other = (round(batch * NEW_TOKENS / statistics.median(each), 1) for each in times)
        results[f"batch {batch}"] = {"vllm_gaudi": ours, "transformers": other, "ratio": round(ours / other, 2)}
    return results


def cold_start() -> dict[str, Any]:
    """Seconds for a new process with an empty vLLM cache folder to build the offline LLM."""
    results = {}
    for name, eager in (("default", False), ("enforce_eager", True)):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", f"import vllm; vllm.LLM({MODEL!r}, enforce_eager={eager})"]
            run = partial(subprocess.run, command, env={**os.environ, "VLLM_CACHE_ROOT": cache}, check=True)
            results[name] = round(_seconds(run), 1)
    return {**results, "ratio": round(results["default"] / results["enforce_eager"], 2)}


def gating() -> dict[str, Any]:
    """Microseconds on the CPU for the selected kernel, and for the general one that masks groups."""
    shapes = {
        "DeepSeek-V3": Routing(256, 8, scoring="sigmoid", groups=8, top_groups=4),
        "Kimi-K2": Routing(384, 8, scoring="sigmoid"),
    }
    results = {}
    for name, routing in shapes.items():
        for tokens in (32, 1024):
            logits = torch.randn(tokens, routing.experts)
            bias = torch.randn(routing.experts) / 10
            results[f"{name}, {tokens} tokens"] = {
                each.kernel: round(min(timeit.repeat(partial(each, logits, logits, bias), number=10, repeat=10)) * 1e5)
                for each in (select_gating(routing), Gating(routing, "masked groups"))
            }
    return results
