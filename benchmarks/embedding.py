"""Embedding by the clock, on the CPU, against sentence-transformers."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

from sentence_transformers import SentenceTransformer
from vllm import LLM

from benchmarks.__main__ import ROOT
from benchmarks.turns import median_seconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 512
BATCH_SIZES = (8, 16, 32, 64)


def _texts(seed: int) -> list[str]:
    """Passages of 3 to 180 words, as many short as long ones on a logarithmic scale."""
    words = (ROOT / "LICENSE").read_text().split()
    generator = random.Random(seed)
    lengths = [round(3 * 60 ** generator.random()) for _ in range(TEXTS)]
    return [" ".join(words[(start := generator.randrange(len(words) - length)) : start + length]) for length in lengths]


def race(rounds: int = 3) -> dict[str, Any]:
    """Texts per second, tokenizing included. All take turns, on fresh texts in each round; the figures are medians."""
    llm = LLM(MODEL, dtype="float32")
    theirs = SentenceTransformer(MODEL, device="cpu")
    runs: dict[str, Callable[[list[str]], Any]] = {
        "vllm_gaudi": partial(llm.embed, use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": -1}),
        **{f"batch {size}": partial(theirs.encode, batch_size=size) for size in BATCH_SIZES},
    }
    seconds = median_seconds(runs, [_texts(0)[:64], *map(_texts, range(1, 1 + rounds))])
    speeds = {name: round(TEXTS / each, 1) for name, each in seconds.items()}
    ours = speeds.pop("vllm_gaudi")
    return {"vllm_gaudi": ours, "sentence-transformers": speeds, "ratio": round(ours / max(speeds.values()), 2)}
