"""Gives the right `stop_reason` on /v1/messages. vLLM says `end_turn` after a named tool and after a stop sequence."""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.anthropic.serving import wrap_data_with_event
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse

from vllm_gaudi.plugin.patches.patch import Original, patch

_SERVING = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_LAST_DELTA = "event: message_delta\ndata: "


@dataclass
class Ending:
    has_tool_call: bool = False
    stopped_by: int | str | None = None  # a token or a stop sequence

    def corrections(self, stop_reason: str | None) -> dict[str, str]:
        if stop_reason != "end_turn":
            return {}
        if isinstance(self.stopped_by, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stopped_by}
        return {"stop_reason": "tool_use"} if self.has_tool_call else {}


@patch(f"{_SERVING}.messages_full_converter")
def convert(original: Original, serving: object, response: ChatCompletionResponse) -> AnthropicMessagesResponse:
    message = original(serving, response)
    choice = response.choices[0]
    ending = Ending(bool(choice.message.tool_calls), choice.stop_reason)
    return message.model_copy(update=ending.corrections(message.stop_reason))


@patch(f"{_SERVING}.message_stream_converter")
async def convert_stream(original: Original, serving: object, chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    ending = Ending()
    async with contextlib.aclosing(original(serving, _noting(ending, chunks))) as events:
        async for event in events:
            if event.startswith(_LAST_DELTA):
                data = json.loads(event.removeprefix(_LAST_DELTA))
                data["delta"].update(ending.corrections(data["delta"].get("stop_reason")))
                event = wrap_data_with_event(json.dumps(data), "message_delta")
            yield event


async def _noting(ending: Ending, chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        choices = json.loads(chunk.removeprefix("data: ")).get("choices", ()) if chunk.startswith("data: {") else ()
        for choice in choices:
            ending.has_tool_call |= bool(choice["delta"].get("tool_calls"))
            ending.stopped_by = choice.get("stop_reason")
        yield chunk
