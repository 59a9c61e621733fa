"""Ends a stream of /v1/responses with an error event when its request is refused.

The engine checks a request only after its stream has begun, and both versions then cut the connection without a word.
"""

import contextlib
from collections.abc import AsyncIterator

from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.entrypoints.openai.responses.serving:OpenAIServingResponses.responses_stream_generator")
async def stream(
    original: Original, serving: OpenAIServingResponses, *args: object, **kwargs: object
) -> AsyncIterator[object]:
    sent = 0
    try:
        async with contextlib.aclosing(original(serving, *args, **kwargs)) as events:
            async for event in events:
                yield event
                sent += 1
    except Exception as exception:
        error = serving.create_error_response(exception).error
        if error.code >= 500:
            raise
        yield ResponseErrorEvent(
            type="error", code=str(error.code), message=error.message, param=error.param, sequence_number=sent
        )
