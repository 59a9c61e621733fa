"""Keeps the prompt out of the answer's text, where it ends in U+FFFD or within a character.

In both versions the tokenizer's stream takes such a prompt for unfinished, and gives all of it with the first new text.
"""

import os

from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.patches.patch import Original, patch

_LAST_TOKENS = 16  # these tell cheaply that a prompt ends well, though a cut within a character may raise a false alarm


@patch("vllm.v1.engine.detokenizer:FastIncrementalDetokenizer.__init__")
def create(
    original: Original, detokenizer: FastIncrementalDetokenizer, tokenizer: TokenizerLike, request: EngineCoreRequest
) -> None:
    original(detokenizer, tokenizer, request)
    skips_special_tokens = present(request.sampling_params).skip_special_tokens
    prompt = request.prompt_token_ids
    if prompt is None:  # it came as embeddings
        return
    for tokens in (prompt[-_LAST_TOKENS:], prompt):
        text = detokenizer.tokenizer.decode(tokens, skips_special_tokens)
        if text and not text.endswith("\ufffd"):
            return
    _leave_out_of_the_first_text(detokenizer, text)


def _leave_out_of_the_first_text(detokenizer: FastIncrementalDetokenizer, prompt_text: str) -> None:
    step = detokenizer._protected_step

    def first_step(next_token_id: int) -> str | None:
        text = step(next_token_id)
        if not text:
            return text
        del detokenizer._protected_step
        return text.removeprefix(os.path.commonprefix([text, prompt_text]))  # noqa: RUF071

    detokenizer._protected_step = first_step
