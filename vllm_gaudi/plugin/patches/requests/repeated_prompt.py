"""Keeps the prompt out of the answer's text, where it ends in U+FFFD or within a character.

In both versions the tokenizer's stream takes such a prompt for unfinished, and gives all of it with the first new text.
"""

import os

from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

from vllm_gaudi.plugin.patches.patch import Original, patch

_LAST_TOKENS = 16  # these tell cheaply that a prompt ends well, though a cut within a character may raise a false alarm


@patch("vllm.v1.engine.detokenizer:FastIncrementalDetokenizer.__init__")
def create(
    original: Original, detokenizer: FastIncrementalDetokenizer, tokenizer: TokenizerLike, request: EngineCoreRequest
) -> None:
    original(detokenizer, tokenizer, request)
    skips_special_tokens = request.sampling_params.skip_special_tokens
    for tokens in (request.prompt_token_ids[-_LAST_TOKENS:], request.prompt_token_ids):
        text = tokenizer._tokenizer.decode(tokens, skips_special_tokens)
        if text and not text.endswith("\ufffd"):
            return
    _leave_out_of_the_first_text(detokenizer, text)


def _leave_out_of_the_first_text(detokenizer: FastIncrementalDetokenizer, prompt_text: str) -> None:
    step = detokenizer._protected_step

    def first_step(token: int) -> str | None:
        text = step(token)
        if not text:
            return text
        del detokenizer._protected_step
        return text.removeprefix(os.path.commonprefix([text, prompt_text]))  # noqa: RUF071

    detokenizer._protected_step = first_step
