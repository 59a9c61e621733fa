"""What becomes of each field of vLLM's SamplingParams: the runner applies it, vLLM does, or the request is refused."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, SamplingType

from vllm_gaudi.plugin.compat import installed
from vllm_gaudi.step.options import MAX_BAD_WORD_TOKENS, MAX_LOGPROB_TOKEN_IDS, Options

RUNNER_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "allowed_token_ids", "bad_words", "min_tokens", "structured_outputs"),
    *("logprobs", "logprob_token_ids", "prompt_logprobs"),
)
FRONT_END_FIELDS = (  # applied by vLLM's scheduler, detokenizer or output processor
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection", "skip_reading_prefix_cache"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("flat_logprobs", "output_kind", "output_text_buffer_length", "skip_clone"),
    *installed.front_end_fields,
)
REFUSED_FIELDS = ("extra_args", "thinking_token_budget", "routed_experts_prompt_start", *installed.refused_fields)


def to_options(params: SamplingParams, vocabulary: int) -> Options:
    def count(wanted: int | None) -> int | None:
        return wanted if wanted is None else vocabulary if wanted < 0 else min(wanted, vocabulary)

    return Options(
        temperature=0.0 if params.sampling_type == SamplingType.GREEDY else params.temperature,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=params.allowed_token_ids or (),
        bad_words=params.bad_words_token_ids or (),
        min_tokens=params.min_tokens,
        stop_token_ids=params.all_stop_token_ids,
        logprobs=count(params.logprobs),
        logprob_token_ids=params.logprob_token_ids or (),
        prompt_logprobs=count(params.prompt_logprobs),
    )


def validate_text(params: Any) -> None:
    """What must be caught before vLLM tokenizes it."""
    if not all(word.strip() for word in getattr(params, "bad_words", None) or ()):
        raise _bad("bad_words", "cannot hold a word of white space alone")


def validate(prompt: Sequence[int], params: SamplingParams, vocabulary: int) -> None:
    """Raise, in the front end, for whatever the runner cannot honour. vLLM turns the error into a 400."""
    for name in REFUSED_FIELDS:
        if _is_set(name, getattr(params, name)):
            raise _bad(name, "is not supported by vllm_gaudi")
    for name, ids in (("prompt", prompt), ("allowed_token_ids", params.allowed_token_ids)):
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise _bad(name, f"holds a token id outside the model's vocabulary, 0 to {vocabulary - 1}")
    for name, numbers in (
        ("seed", [params.seed or 0]),
        ("top_k", [params.top_k]),
        ("repetition_detection", astuple(params.repetition_detection) if params.repetition_detection else ()),
        ("stop_token_ids", params.stop_token_ids or ()),
    ):
        if not all(-(2**63) <= number < 2**63 for number in numbers):
            raise _bad(name, "does not fit in 64 bits")
    if not all(map(math.isfinite, (params.logit_bias or {}).values())):
        raise _bad("logit_bias", "must hold finite numbers")
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        raise _bad("skip_reading_prefix_cache", "cannot be off with prompt_logprobs: cached tokens have no logprobs")
    if len(params.logprob_token_ids or ()) > MAX_LOGPROB_TOKEN_IDS:
        raise _bad("logprob_token_ids", f"may hold at most {MAX_LOGPROB_TOKEN_IDS} ids")

    words = params.bad_words_token_ids or ()
    if sum(len(word) for word in words if len(word) > 1) > MAX_BAD_WORD_TOKENS:
        raise _bad("bad_words", f"may take at most {MAX_BAD_WORD_TOKENS} tokens in all")
    banned = {word[-1] for word in words} | (params.all_stop_token_ids if params.min_tokens else set())
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        raise _bad("allowed_token_ids", "may leave no token once bad_words and min_tokens are applied")


def _is_set(name: str, value: Any) -> bool:
    if isinstance(value, bool | dict):
        return bool(value)
    return value is not None and not (name == "routed_experts_prompt_start" and value == 0)


def _bad(name: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{name} {problem}.", parameter=name)
