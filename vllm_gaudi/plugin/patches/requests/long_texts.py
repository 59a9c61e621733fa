"""Tokenizes little more of a long text than the model can take.

Both versions tokenize all of it before they truncate or refuse it, which takes 300 bytes of memory a character.
"""

from vllm.entrypoints.pooling.scoring.io_processor import CrossEncoderIOProcessor
from vllm.inputs import TextPrompt, TokensPrompt
from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.tokenizers import TokenizerLike

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.patches.patch import Original, patch

_USUAL_CHARACTERS = 6  # to a token, at most
_SPARE_TOKENS = 256  # those next to a cut may differ from the whole text's


@patch("vllm.renderers.base:BaseRenderer._tokenize_prompt", on_0_26=True)
def tokenize(original: Original, renderer: BaseRenderer, prompt: TextPrompt, params: TokenizeParams) -> TokensPrompt:
    tokenized = original(renderer, _shortened(renderer, prompt, params), params)
    tokenized["prompt"] = prompt["prompt"]
    return tokenized


@patch("vllm.renderers.base:BaseRenderer._tokenize_text_prompt", on_0_26=False)
def tokenize_and_tell_of_a_cut(
    original: Original, renderer: BaseRenderer, prompt: TextPrompt, params: TokenizeParams
) -> tuple[TokensPrompt, bool]:
    tokenized, is_cut = original(renderer, _shortened(renderer, prompt, params), params)
    tokenized["prompt"] = prompt["prompt"]
    return tokenized, is_cut


def _shortened(renderer: BaseRenderer, prompt: TextPrompt, params: TokenizeParams) -> TextPrompt:
    tokenizer = renderer.get_tokenizer()
    is_truncated = params.truncate_prompt_tokens is not None
    keeps_end = is_truncated and (params.truncation_side or tokenizer.truncation_side) == "left"
    counts_from_the_start = keeps_end and params.return_token_offsets
    most_tokens = None if counts_from_the_start else params.max_input_tokens
    return {**prompt, "prompt": enough_of(prompt["prompt"], most_tokens, tokenizer, keeps_end)}


@patch("vllm.entrypoints.pooling.scoring.io_processor:CrossEncoderIOProcessor.get_score_prompt")
def join_pair(
    original: Original,
    processor: CrossEncoderIOProcessor,
    data_1: object,
    data_2: object,
    encode_kwargs: dict[str, object],
    *args: object,
    **kwargs: object,
) -> object:
    tokenizer = processor.tokenizer
    keeps_start = encode_kwargs.get("truncation") and tokenizer.truncation_side == "right"
    most_tokens = processor.model_config.max_model_len if keeps_start else None
    pair = [enough_of(data, most_tokens, tokenizer) if isinstance(data, str) else data for data in (data_1, data_2)]
    return original(processor, *pair, encode_kwargs, *args, **kwargs)


def enough_of(text: str, most_tokens: int | None, tokenizer: TokenizerLike, keeps_end: bool = False) -> str:
    """Gives the start or the end of the text, if that has well over `most_tokens`. Otherwise it is the whole text."""
    size = len(text) if most_tokens is None else _USUAL_CHARACTERS * (most_tokens + _SPARE_TOKENS)
    most = limits.MAX_CHARACTERS_OF_ANY_LENGTH if most_tokens is None else limits.MAX_TOKENIZED_CHARACTERS
    while True:
        if min(size, len(text)) > most:
            raise refusal("text", f"may have at most {most} characters to tokenize")
        if most_tokens is None or size >= len(text):
            return text
        part = text[-size:] if keeps_end else text[:size]
        if len(tokenizer.encode(part, add_special_tokens=False)) > most_tokens + _SPARE_TOKENS:
            return part
        size *= 2
