import asyncio

import pytest


def scenario():
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.exceptions import VLLMValidationError

    from vllm_gaudi.plugin.patches.backports import messages_errors
    from vllm_gaudi.plugin.patches.patch import install

    async def fails(self, error):
        raise error

    async def stream(error):
        async def chunks():
            yield f"data: {serving.create_streaming_error_response(error)}\n\n"

        return "".join([event async for event in serving.message_stream_converter(chunks())])

    AnthropicServingMessages.create_messages = fails
    install(messages_errors)
    serving = object.__new__(AnthropicServingMessages)
    with pytest.raises(RuntimeError):
        asyncio.run(serving.create_messages(RuntimeError()))
    assert "internal_error" in asyncio.run(stream(RuntimeError()))
    refusal = VLLMValidationError("No.")
    return asyncio.run(serving.create_messages(refusal)).error.code, asyncio.run(stream(refusal))


def test_a_refusal_is_the_clients_error(in_vllm):
    outcome = in_vllm(scenario)
    status, events = outcome
    assert status == 400
    assert events.count("event: ") == 1
    assert '"invalid_request_error", "message": "No."' in events
