import asyncio

import pytest


def scenario():
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.exceptions import VLLMValidationError

    from vllm_gaudi.plugin.compat import installed
    from vllm_gaudi.plugin.patches import messages_errors

    if not installed.messages_route_hides_refusals:
        return None

    async def fails(self, error):
        raise error

    async def stream(error):
        async def chunks():
            yield f"data: {serving.create_streaming_error_response(error)}\n\n"

        return "".join([event async for event in serving.message_stream_converter(chunks())])

    AnthropicServingMessages.create_messages = fails
    messages_errors.apply()
    messages_errors.apply()
    serving = object.__new__(AnthropicServingMessages)
    with pytest.raises(RuntimeError):
        asyncio.run(serving.create_messages(RuntimeError()))
    assert "internal_error" in asyncio.run(stream(RuntimeError()))
    refusal = VLLMValidationError("No.")
    return asyncio.run(serving.create_messages(refusal)).error.code, asyncio.run(stream(refusal))


def test_a_refusal_is_the_clients_error(in_vllm):
    outcome = in_vllm(scenario)
    if outcome is None:
        pytest.skip("this vLLM needs no patch")
    status, events = outcome
    assert status == 400
    assert events.count("event: ") == 1
    assert '"invalid_request_error", "message": "No."' in events
