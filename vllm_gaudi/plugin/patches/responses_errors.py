"""Ends a stream of /v1/responses with an error event when its request is refused.

Target: `OpenAIServingResponses.responses_stream_generator`.
Reason: the engine checks a request only after its stream has begun, and vLLM then cuts the connection without a word.
Versions: 0.26.0, 0.35.0.
Remove when: that generator reports every error as an event.
"""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses


def apply() -> None:
    original = vars(OpenAIServingResponses)["responses_stream_generator"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    async def responses_stream_generator(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        sent = 0
        try:
            async with contextlib.aclosing(original(self, *args, **kwargs)) as events:
                async for event in events:
                    yield event
                    sent += 1
        except Exception as exception:
            error = self.create_error_response(exception).error
            if error.code >= 500:
                raise
            yield ResponseErrorEvent(
                type="error", code=str(error.code), message=error.message, param=error.param, sequence_number=sent
            )

    responses_stream_generator.gaudi_patch = True  # type: ignore[attr-defined]
    OpenAIServingResponses.responses_stream_generator = responses_stream_generator
