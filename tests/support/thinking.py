"""The thinking budget, by a plain search of the tokens."""

import json
import math
from pathlib import Path

import torch

from tests.support.models import EOS, tiny
from tests.support.quantized import rewritten

START = [EOS + 1]
END = [EOS + 2, 0]  # "<extra0>" and "<extra1>!"
FLAG = "--reasoning-config " + json.dumps(
    {"reasoning_start_str": "<extra0>", "reasoning_end_str": "<extra1>!"}, separators=(",", ":")
)


def with_think_tokens():
    """The tiny Llama, with the markers that vLLM's reasoning parsers know."""
    from transformers import AutoTokenizer

    folder = rewritten(tiny("llama")[0])
    saved = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    Path(folder, "tokenizer.json").write_text(saved.replace("<extra0>", "<think>").replace("<extra1>", "</think>"))
    return folder


def within_budget(prompt, budget, scores, history, start=START, end=END):
    """The scores, of which only the next token of the end is left once an open stretch has had its budget."""
    tokens = [*prompt, *history]
    opened, closed = (
        max((stop for stop in range(len(tokens) + 1) if tokens[:stop][-len(marker) :] == marker), default=0)
        for marker in (start, end)
    )
    first_forced = max(opened + budget, len(prompt))
    if opened <= closed or len(tokens) < first_forced:
        return scores
    return scores.where(torch.arange(len(scores)) == end[len(tokens) - first_forced], -math.inf)
