"""Defines the way from a caller's parameters to a request that the engine can be given."""

import copy
from collections.abc import Callable
from numbers import Integral
from typing import TypeVar

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.grammar_trial import trials_of
from vllm_gaudi.plugin.frontend.pooling_options import validate_pooling
from vllm_gaudi.plugin.frontend.prompt import separate_images, validate_prompt
from vllm_gaudi.plugin.frontend.prompt_embeddings import settle_embeddings
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.frontend.request_options import validate, validate_text
from vllm_gaudi.plugin.frontend.speech import settle_speech
from vllm_gaudi.plugin.frontend.transfer_params import checked_extra_args

# What Python raises for a value of the wrong form. vLLM answers most of these with a 500.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
_UNSENDABLE = (*_MALFORMED, msgspec.MsgspecError)
Params = TypeVar("Params", SamplingParams, PoolingParams)
_DECODER = MsgpackDecoder(EngineCoreRequest)


def admit(
    processor: InputProcessor, params: SamplingParams, process: Callable[[SamplingParams], EngineCoreRequest]
) -> EngineCoreRequest:
    """`process` is vLLM's own step. It gets no grammar, which only a trial may read."""
    validate_text(params)
    grammar = params.structured_outputs and trials_of(processor).check(params.structured_outputs)
    plain = copy.copy(params)
    plain.structured_outputs = None
    plain.extra_args = checked_extra_args(params, processor.vllm_config)
    request = _processed(processor, plain, process)

    final = present(request.sampling_params)
    if request.prompt_embeds is not None:
        settle_embeddings(request, processor.model_config)
    if processor.model_config.is_encoder_decoder:
        settle_speech(request, processor.model_config)
    prompt_length = len(request.prompt_token_ids or present(request.prompt_embeds))
    final.structured_outputs = grammar
    if final.n > 1 and final.n * prompt_length > limits.MAX_COPIED_TOKENS:
        raise refusal("n", f"times the prompt's tokens may be at most {limits.MAX_COPIED_TOKENS}")
    embedded_bytes = 0 if request.prompt_embeds is None else request.prompt_embeds.nbytes
    if final.n > 1 and final.n * embedded_bytes > limits.MAX_COPIED_BYTES:
        raise refusal("n", f"times the bytes of prompt_embeds may be at most {limits.MAX_COPIED_BYTES}")
    model = processor.model_config
    validate(final, model.get_vocab_size())
    # vLLM 0.26.0 never ends a request that is short of its min_tokens, even when the context is full.
    final.min_tokens = min(final.min_tokens, max(model.max_model_len - prompt_length, 0))
    _check_wire_form(request)
    return request


def admit_for_pooling(
    processor: InputProcessor, params: PoolingParams, process: Callable[[PoolingParams], EngineCoreRequest]
) -> EngineCoreRequest:
    request = _processed(processor, params, process)
    _check_wire_form(request)
    validate_pooling(present(request.pooling_params), processor.model_config)
    return request


def _processed(
    processor: InputProcessor, params: Params, process: Callable[[Params], EngineCoreRequest]
) -> EngineCoreRequest:
    try:
        request = process(params)
    except VLLMValidationError:
        raise
    except _MALFORMED as error:
        raise VLLMValidationError(str(error)) from error
    validate_prompt(request, processor.model_config)
    separate_images(request)
    return request


def check_sendable(name: str, value: object) -> None:
    try:
        MsgpackEncoder().encode(value)
    except _UNSENDABLE as error:
        raise refusal(name, f"cannot be sent to the engine: {error}") from error


def _check_wire_form(request: EngineCoreRequest) -> None:
    """A request that the engine cannot decode kills the thread that reads all requests."""
    for kind in set(map(type, request.prompt_token_ids or ())):
        if kind is bool or not issubclass(kind, Integral):
            raise refusal("prompt", f"holds a token id of type {kind.__name__}")
    # These travel in other ways.
    request = msgspec.structs.replace(request, prompt_token_ids=None, prompt_embeds=None, mm_features=None)
    try:
        _DECODER.decode(MsgpackEncoder().encode(request))
    except _UNSENDABLE as error:
        for holder in (present(request.sampling_params or request.pooling_params), request):
            for name in holder.__struct_fields__:
                check_sendable(name, getattr(holder, name))
        raise VLLMValidationError(f"The request cannot be sent to the engine: {error}") from error
