"""Says what becomes of each field of SamplingParams: the runner or vLLM applies it, or it is ignored or refused."""

import math
from dataclasses import astuple

from vllm.sampling_params import BeamSearchParams, SamplingParams, SamplingType

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.step.options import MAX_BAD_WORD_TOKENS, Options

RUNNER_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "allowed_token_ids", "bad_words", "min_tokens", "structured_outputs", "thinking_token_budget"),
    *("logprobs", "logprob_token_ids", "prompt_logprobs"),
)
FRONT_END_FIELDS = (  # applied by vLLM's scheduler, detokenizer or output processor
    *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection", "skip_reading_prefix_cache"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("flat_logprobs", "output_kind", "output_text_buffer_length", "skip_clone"),
    *vllm_version.front_end_fields,
)
REFUSED_FIELDS = ("routed_experts_prompt_start", *vllm_version.refused_fields)
IGNORED_FIELDS = ("extra_args",)
REFUSED_EXTRA_ARGS = ("ec_transfer_params",)  # vLLM moves such fields of a request into `extra_args`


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
        thinking_budget=params.thinking_token_budget,
        logprobs=count(params.logprobs),
        logprob_token_ids=params.logprob_token_ids or (),
        prompt_logprobs=count(params.prompt_logprobs),
    )


def validate_text(params: SamplingParams) -> None:
    """Refuses what must be caught before vLLM copies or tokenizes it."""
    lists = {name: getattr(params, name) for name in limits.MAX_ENTRIES}
    limits.check_lists(lists)
    for name, entries in lists.items():
        limits.check_content(name, entries)
    if not all(word.strip() for word in params.bad_words or ()):
        raise refusal("bad_words", "cannot hold a word of white space alone")
    for name in REFUSED_EXTRA_ARGS:
        if (params.extra_args or {}).get(name):
            raise refusal(name, "is not supported by vllm_gaudi")


def validate(params: SamplingParams, vocabulary: int) -> None:
    """Raises, in the front end, for whatever the runner cannot honour. vLLM turns the error into a 400."""
    for name in REFUSED_FIELDS:
        if _is_set(name, getattr(params, name)):
            raise refusal(name, "is not supported by vllm_gaudi")
    if not all(0 <= token < vocabulary for token in params.allowed_token_ids or ()):
        raise refusal("allowed_token_ids", f"holds a token id outside the model's vocabulary, 0 to {vocabulary - 1}")
    for name, numbers in (
        ("seed", [params.seed or 0]),
        ("top_k", [params.top_k]),
        ("thinking_token_budget", [params.thinking_token_budget or 0]),
        ("repetition_detection", astuple(params.repetition_detection) if params.repetition_detection else ()),
        ("stop_token_ids", params.stop_token_ids or ()),
    ):
        if not all(-(2**63) <= number < 2**63 for number in numbers):
            raise refusal(name, "does not fit in 64 bits")
    if not all(map(math.isfinite, (params.logit_bias or {}).values())):
        raise refusal("logit_bias", "must hold finite numbers")
    if params.prompt_logprobs is not None and not params.skip_reading_prefix_cache:
        raise refusal("skip_reading_prefix_cache", "cannot be off with prompt_logprobs: cached tokens have no logprobs")

    words = params.bad_words_token_ids or ()
    if sum(len(word) for word in words if len(word) > 1) > MAX_BAD_WORD_TOKENS:
        raise refusal("bad_words", f"may take at most {MAX_BAD_WORD_TOKENS} tokens in all")
    banned = {word[-1] for word in words} | (params.all_stop_token_ids if params.min_tokens else set())
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        raise refusal("allowed_token_ids", "may leave no token once bad_words and min_tokens are applied")


def validate_beams(params: BeamSearchParams) -> None:
    if not abs(params.length_penalty) <= limits.MAX_LENGTH_PENALTY:
        raise refusal("length_penalty", f"must lie within ±{limits.MAX_LENGTH_PENALTY}")
    if params.beam_width < 1:
        raise refusal("n", "must be at least 1, as the width of a beam search")


def _is_set(name: str, value: object) -> bool:
    if isinstance(value, bool | dict):
        return bool(value)
    return value is not None and not (name == "routed_experts_prompt_start" and value == 0)
