"""Lets streams go on while a request's many prompts are admitted, or aborted.

Both versions admit them all in one turn of the event loop. They abort them one by one, and for each the engine rebuilds
its whole queue.
"""

import asyncio
import copy

from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient

from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.request_options import validate_text
from vllm_gaudi.plugin.patches.patch import Original, patch

_PROMPTS_IN_A_TURN = 8


@patch("vllm.v1.engine.async_llm:AsyncLLM.add_request")
async def add_request(
    original: Original,
    engine: AsyncLLM,
    request_id: str,
    prompt: object,
    params: object,
    *args: object,
    **kwargs: object,
) -> object:
    tokenizer = engine.input_processor.tokenizer
    if isinstance(params, SamplingParams) and params.bad_words and tokenizer is not None:
        async with companion(engine, "tokenizing", asyncio.Lock):  # so the later prompts find what the first has made
            await asyncio.to_thread(_tokenize_bad_words, copy.copy(params), tokenizer)
    async with companion(engine, "turn", lambda: asyncio.Semaphore(_PROMPTS_IN_A_TURN)):
        await asyncio.sleep(0)
    return await original(engine, request_id, prompt, params, *args, **kwargs)


def _tokenize_bad_words(params: SamplingParams, tokenizer: TokenizerLike) -> None:
    validate_text(params)
    params.update_from_tokenizer(tokenizer)


async def _abort_together(original: Original, client: AsyncMPClient, request_ids: list[str]) -> None:
    """The first caller waits a turn, in which the others join it. It may be cancelled meanwhile."""
    gathered = vars(client).setdefault("gaudi_aborts", [])
    is_first = not gathered
    gathered += request_ids

    async def send() -> None:
        await original(client, vars(client).pop("gaudi_aborts"))

    if is_first and request_ids:
        await asyncio.shield(send())


abort = patch("vllm.v1.engine.core_client:AsyncMPClient.abort_requests_async")(_abort_together)
abort_in_replicas = patch("vllm.v1.engine.core_client:DPLBAsyncMPClient.abort_requests_async")(_abort_together)
