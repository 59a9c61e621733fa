import random
from unittest import mock

from tests.support.models import tiny

LENGTH = 64


def tokenize_long_texts(folder):
    import pytest
    from vllm import EngineArgs
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers import TokenizeParams, renderer_from_config

    renderer = renderer_from_config(EngineArgs(folder, max_model_len=LENGTH).create_engine_config())
    tokenizer = renderer.get_tokenizer()
    text = "".join(random.Random(0).choices("ab é😀\n", k=200_000))
    whole = tokenizer.encode(text)
    lengths = []
    call = type(tokenizer).__call__

    def measuring(self, text, *args, **kwargs):
        lengths.append(len(text))
        return call(self, text, *args, **kwargs)

    with mock.patch.object(type(tokenizer), "__call__", measuring):
        for side in (None, "left", "right"):
            params = TokenizeParams(LENGTH, truncate_prompt_tokens=-1, truncation_side=side)
            expected = whole[-LENGTH:] if (side or tokenizer.truncation_side) == "left" else whole[:LENGTH]
            assert renderer.tokenize_prompt({"prompt": text}, params)["prompt_token_ids"] == expected
        with pytest.raises(VLLMValidationError, match="characters to tokenize"):
            renderer.tokenize_prompt({"prompt": "a" * (2**22 + 1)}, TokenizeParams(None))
    return max(lengths)


def test_a_long_text_is_truncated_as_if_it_had_been_tokenized_whole(in_patched_vllm):
    assert in_patched_vllm(tokenize_long_texts, tiny("llama")[0]) < 4000


def test_a_start_that_holds_few_tokens_is_not_enough():
    from vllm_gaudi.plugin.patches.requests.long_texts import enough_of

    words = mock.Mock(encode=lambda text, **options: text.split())
    text = " " * 50_000 + "word " * 100_000
    part = enough_of(text, LENGTH, words)
    assert len(part.split()) > LENGTH
    assert len(part) < len(text) / 4
