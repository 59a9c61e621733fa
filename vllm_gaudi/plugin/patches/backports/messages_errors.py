"""Answers a refusal on /v1/messages as the client's error.

These routes answer every exception with a 500, and a refusal within a stream with an internal error.
"""

import contextlib
import json
from collections.abc import AsyncIterator

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages, wrap_data_with_event

from vllm_gaudi.plugin.patches.patch import Original, patch

_SERVING = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"


@patch(f"{_SERVING}.message_stream_converter")
async def message_stream_converter(
    original: Original, serving: AnthropicServingMessages, chunks: AsyncIterator[str]
) -> AsyncIterator[str]:
    refusals: list[str] = []
    async with contextlib.aclosing(original(serving, _until_refused(chunks, refusals))) as events:
        async for event in events:
            yield event
    for message in refusals:
        refusal = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        yield wrap_data_with_event(json.dumps(refusal), "error")


async def _until_refused(chunks: AsyncIterator[str], refusals: list[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        if chunk.startswith('data: {"error"'):
            error = json.loads(chunk.removeprefix("data: "))["error"]
            if error["code"] < 500:
                refusals.append(error["message"])
                return
        yield chunk


async def _return_refusals(
    original: Original, serving: AnthropicServingMessages, *args: object, **kwargs: object
) -> object:
    try:
        return await original(serving, *args, **kwargs)
    except Exception as exception:
        response = serving.create_error_response(exception)
        if response.error.code >= 500:
            raise
        return response


create_messages = patch(f"{_SERVING}.create_messages")(_return_refusals)
count_tokens = patch(f"{_SERVING}.count_tokens")(_return_refusals)
