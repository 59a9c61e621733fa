"""Waits for a grammar's trial without holding up the server, and answers a grammar's later fault with a 400.

Both versions validate a grammar on the event loop, and answer any request that the engine ends in error with a 500.
"""

import contextlib
import copy
from collections.abc import AsyncIterator

from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend.admission import check_sendable
from vllm_gaudi.plugin.frontend.grammar_trial import trials_of
from vllm_gaudi.plugin.frontend.guarded_grammar import FAULT
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.engine.async_llm:AsyncLLM.generate")
def generate(
    original: Original,
    engine: AsyncLLM,
    prompt: object,
    sampling_params: SamplingParams,
    *args: object,
    **kwargs: object,
) -> AsyncIterator[RequestOutput]:
    # These join the request only after `process_inputs` has checked it.
    check_sendable("chat_template_kwargs", kwargs.get("reasoning_parser_kwargs"))
    if getattr(sampling_params, "structured_outputs", None) is None:
        return original(engine, prompt, sampling_params, *args, **kwargs)
    return _with_grammar(original, engine, prompt, copy.copy(sampling_params), *args, **kwargs)


async def _with_grammar(
    original: Original, engine: AsyncLLM, prompt: object, params: SamplingParams, *args: object, **kwargs: object
) -> AsyncIterator[RequestOutput]:
    trials = trials_of(engine.input_processor)
    params.structured_outputs = await trials.check_async(present(params.structured_outputs))
    async with contextlib.aclosing(original(engine, prompt, params, *args, **kwargs)) as results:
        async for result in results:
            for choice in result.outputs:
                if choice.finish_reason == "error" and str(choice.stop_reason).startswith(FAULT):
                    raise VLLMValidationError(choice.stop_reason)
            yield result
