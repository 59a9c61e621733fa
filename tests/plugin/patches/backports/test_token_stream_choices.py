import asyncio
import json
from types import SimpleNamespace


def scenario():
    from vllm import SamplingParams
    from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
    from vllm.outputs import CompletionOutput, RequestOutput

    from vllm_gaudi.plugin.patches.backports import token_stream_choices
    from vllm_gaudi.plugin.patches.patch import install

    async def results():
        for choice in (0, 1):
            yield RequestOutput("0", "", [1], None, [CompletionOutput(choice, "", [7 + choice], None, None)], False)

    async def stream():
        serving = object.__new__(ServingTokens)
        serving.enable_prompt_tokens_details = False
        request = SimpleNamespace(sampling_params=SamplingParams(n=2), stream_options=None)
        chunks = serving.serve_tokens_stream_generator(request, results(), "0", "model", SimpleNamespace())
        return [chunk async for chunk in chunks]

    install(token_stream_choices)
    return asyncio.run(stream())


def test_a_choice_may_start_after_the_first_output(in_vllm):
    chunks = in_vllm(scenario)
    choices = [json.loads(chunk.removeprefix("data: "))["choices"][0] for chunk in chunks[:-1]]
    assert [(choice["index"], choice["token_ids"]) for choice in choices] == [(0, [7]), (1, [8])]
