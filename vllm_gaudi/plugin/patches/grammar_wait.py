"""Waits for a grammar's trial without holding up the server, and answers a grammar's later fault with a 400.

Target: `AsyncLLM.generate`.
Reason: vLLM validates a grammar on the event loop, and answers any request that the engine ends in error with a 500.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM validates off the event loop, and tells a grammar's fault from its own.
"""

import contextlib
import copy
import functools
from collections.abc import AsyncIterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_gaudi.plugin.frontend.admission import check_sendable
from vllm_gaudi.plugin.frontend.grammar_trial import trials_of
from vllm_gaudi.plugin.frontend.guarded_grammar import FAULT


def apply() -> None:
    original = vars(AsyncLLM)["generate"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def generate(self: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        # These join the request only after `process_inputs` has checked it.
        check_sendable("chat_template_kwargs", kwargs.get("reasoning_parser_kwargs"))
        if getattr(sampling_params, "structured_outputs", None) is None:
            return original(self, prompt, sampling_params, *args, **kwargs)
        return with_grammar(self, prompt, copy.copy(sampling_params), *args, **kwargs)

    async def with_grammar(self: Any, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        params.structured_outputs = await trials_of(self.input_processor).check_async(params.structured_outputs)
        async with contextlib.aclosing(original(self, prompt, params, *args, **kwargs)) as results:
            async for result in results:
                for choice in result.outputs:
                    if choice.finish_reason == "error" and str(choice.stop_reason).startswith(FAULT):
                        raise VLLMValidationError(choice.stop_reason)
                yield result

    generate.gaudi_patch = True  # type: ignore[attr-defined]
    AsyncLLM.generate = generate
