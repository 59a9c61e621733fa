"""Checks the parameters of a beam search, which never pass through `process_inputs`.

In both versions a huge `length_penalty`, a beam of length zero, or `echo` with `logprobs` gets a 500. Offline, the
search compiles its grammar in the caller's process.
"""

import copy
from typing import Any

from vllm.config import ModelConfig
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.sampling_params import BeamSearchParams

from vllm_gaudi.plugin.frontend.grammar_trial import trials_of
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.frontend.request_options import validate_beams
from vllm_gaudi.plugin.patches.patch import Original, patch

_PACKAGE = "vllm.entrypoints.generate.beam_search"


def _validate(params: BeamSearchParams, model: ModelConfig) -> None:
    if model.is_encoder_decoder:
        raise refusal("use_beam_search", "is not supported for speech, where it would pick tokens that are suppressed")
    validate_beams(params)


@patch(f"{_PACKAGE}.online:BeamSearchOnlineMixin.beam_search")
def search_online(
    original: Original,
    serving: Any,
    prompt: object,
    request_id: str,
    params: BeamSearchParams,
    *args: object,
    **kwargs: object,
) -> object:
    _validate(params, serving.model_config)
    return original(serving, prompt, request_id, params, *args, **kwargs)


@patch(f"{_PACKAGE}.offline:BeamSearchOfflineMixin.beam_search")
def search_offline(
    original: Original,
    llm: BeamSearchOfflineMixin,
    prompts: object,
    params: BeamSearchParams,
    *args: object,
    **kwargs: object,
) -> object:
    _validate(params, llm.llm_engine.model_config)
    if (grammar := params.structured_outputs) is not None:
        params = copy.copy(params)
        tried = trials_of(llm.llm_engine.input_processor).check(grammar)
        params.structured_outputs = copy.copy(tried)
    return original(llm, prompts, params, *args, **kwargs)


@patch(f"{_PACKAGE}.utils:get_beam_search_score")
def score(original: Original, beam: object, cumulative_logprob: float, *args: object, **kwargs: object) -> float:
    try:
        return original(beam, cumulative_logprob, *args, **kwargs)
    except ZeroDivisionError:  # a prompt of EOS alone, answered by EOS
        return cumulative_logprob


@patch("vllm.entrypoints.openai.completion.protocol:CompletionRequest.to_beam_search_params")
def to_params(original: Original, request: CompletionRequest, *args: object, **kwargs: object) -> BeamSearchParams:
    if request.echo and request.logprobs is not None:
        raise refusal("echo", "cannot be used with logprobs in a beam search, which does not score the prompt")
    return original(request, *args, **kwargs)
