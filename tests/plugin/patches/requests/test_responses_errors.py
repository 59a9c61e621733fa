import asyncio

import pytest


def scenario():
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.exceptions import VLLMValidationError

    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import responses_errors

    async def fails(self, error):
        yield "created"
        raise error

    async def events(error):
        serving = object.__new__(OpenAIServingResponses)
        return [event async for event in serving.responses_stream_generator(error)]

    OpenAIServingResponses.responses_stream_generator = fails
    install(responses_errors)
    with pytest.raises(RuntimeError):
        asyncio.run(events(RuntimeError()))
    _, last = asyncio.run(events(VLLMValidationError("No.")))
    return last.type, last.code, last.message, last.sequence_number


def test_a_refusal_is_the_last_event(in_vllm):
    assert in_vllm(scenario) == ("error", "400", "No.", 1)
