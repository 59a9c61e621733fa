"""Answers a refusal on /v1/messages as the client's error.

Target: `AnthropicServingMessages.create_messages`, `count_tokens` and `message_stream_converter`.
Reason: these routes answer every exception with a 500, and a refusal within a stream with an internal error.
Versions: 0.26.0. 0.35.0 tells the two apart.
Remove when: 0.26.0 is no longer supported.
"""

import contextlib
import functools
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages, wrap_data_with_event

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original = vars(AnthropicServingMessages)["message_stream_converter"]
    if not installed.messages_route_hides_refusals or getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    async def message_stream_converter(self: Any, chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        refusals: list[str] = []
        async with contextlib.aclosing(original(self, _until_refused(chunks, refusals))) as events:
            async for event in events:
                yield event
        for message in refusals:
            refusal = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
            yield wrap_data_with_event(json.dumps(refusal), "error")

    message_stream_converter.gaudi_patch = True  # type: ignore[attr-defined]
    AnthropicServingMessages.message_stream_converter = message_stream_converter
    for name in ("create_messages", "count_tokens"):
        setattr(AnthropicServingMessages, name, _returning_refusals(vars(AnthropicServingMessages)[name]))


async def _until_refused(chunks: AsyncIterator[str], refusals: list[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        if chunk.startswith('data: {"error"'):
            error = json.loads(chunk.removeprefix("data: "))["error"]
            if error["code"] < 500:
                refusals.append(error["message"])
                return
        yield chunk


def _returning_refusals(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def handle(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await original(self, *args, **kwargs)
        except Exception as exception:
            response = self.create_error_response(exception)
            if response.error.code >= 500:
                raise
            return response

    return handle
