"""Tokenizes a request's bad words once. Both versions do so for each of its prompts, while every stream waits."""

import functools

from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.sampling_params:SamplingParams.update_from_tokenizer")
def tokenize(original: Original, params: SamplingParams, tokenizer: TokenizerLike) -> None:
    if params.bad_words:
        params._bad_words_token_ids = _tokenized(original, tuple(params.bad_words), tokenizer)


@functools.lru_cache(maxsize=32)
def _tokenized(original: Original, words: tuple[str, ...], tokenizer: TokenizerLike) -> list[list[int]]:
    params = SamplingParams(bad_words=list(words))
    original(params, tokenizer)
    return present(params.bad_words_token_ids)
