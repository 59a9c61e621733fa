"""Gives a 400 for prompt embeddings that are broken or huge. Both versions give a 500, or unpack them first."""

import asyncio

from vllm.config import ModelConfig

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.frontend.prompt_embeddings import check_saved
from vllm_gaudi.plugin.patches.patch import Original, patch


def _load(original: Original, model: ModelConfig, encoded: bytes) -> object:
    if model.enable_prompt_embeds:
        check_saved(model, encoded)
    return original(model, encoded)


of_a_completion = patch("vllm.renderers.base:safe_load_prompt_embeds")(_load)
of_a_chat = patch(f"{vllm_version.chat_parser}:safe_load_prompt_embeds")(_load)


@patch(f"{vllm_version.chat_parser}:safe_load_prompt_embeds_async")
async def of_a_served_chat(original: Original, model: ModelConfig, encoded: bytes) -> object:
    await asyncio.to_thread(check_saved, model, encoded)
    return await original(model, encoded)
