"""Streams several choices on /inference/v1/generate.

vLLM counts the choices in the first output, and fails with a 500 on one that gets its first token later.
"""

import contextlib
import copy
from collections.abc import AsyncGenerator

from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.outputs import CompletionOutput, RequestOutput

from vllm_gaudi.plugin.patches.patch import Original, patch

Results = AsyncGenerator[RequestOutput, None]


@patch("vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens_stream_generator")
def stream(
    original: Original, serving: object, request: GenerateRequest, results: Results, *args: object, **kwargs: object
) -> object:
    return original(serving, request, _after_every_choice(request.sampling_params.n, results), *args, **kwargs)


async def _after_every_choice(choices: int, results: Results) -> Results:
    """Opens with an output that has each choice and no token, of which the client sees nothing."""
    is_first = True
    async with contextlib.aclosing(results):
        async for result in results:
            if is_first:
                is_first = False
                opening = copy.copy(result)
                opening.outputs = [CompletionOutput(index, "", [], None, None) for index in range(choices)]
                yield opening
            yield result
