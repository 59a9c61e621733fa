"""Keeps the words after a transcript's last timestamp, as a segment that ends with its clip's 30 seconds.

Both versions leave them out of `verbose_json`, and answer with a 500 if there is no word at all.
"""

from collections.abc import Sequence
from typing import Any

from vllm.logprobs import Logprob

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.entrypoints.speech_to_text.base.serving:SpeechToTextBaseServing._get_verbose_segments")
def get_segments(
    original: Original, serving: Any, *, tokens: tuple[int, ...], log_probs: Sequence[object], **others: object
) -> object:
    tokenizer = serving.tokenizer
    earliest, latest = tokenizer.encode("<|0.00|><|30.00|>", add_special_tokens=False)
    if tokens[-1] == tokenizer.eos_token_id:
        tokens = tokens[:-1]
    if not tokens:
        return []
    if tokens[-1] < earliest:
        log_probs = [*list(log_probs)[: len(tokens)], {latest: Logprob(0.0)}]
        tokens = (*tokens, latest)
    return original(serving, tokens=tokens, log_probs=log_probs, **others)
