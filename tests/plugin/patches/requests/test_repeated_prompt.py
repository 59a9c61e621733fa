import random

from tests.support.models import EOS, byte_tokenizer


def falling_back_to_bytes():
    """As Llama 2's. One bad byte spoils a whole run of them."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {".": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def detokenize(cases, make_tokenizer=byte_tokenizer):
    from vllm import SamplingParams
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    tokenizer = make_tokenizer()
    texts = []
    for prompt, output in cases:
        request = type(
            "Request", (), {"request_id": "", "prompt_token_ids": prompt, "sampling_params": SamplingParams()}
        )
        detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request())
        for token in output:
            detokenizer.update([token], False)
        texts.append(detokenizer.output_text)
    return texts


def test_the_text_is_what_follows_the_prompt(in_patched_vllm):
    rng = random.Random(0)
    encode = byte_tokenizer().encode

    def text():
        return "".join(rng.choices("a é\ufffd😀", k=rng.randint(1, 30)))

    pairs = [(text(), text() + ".") for _ in range(200)]
    cases = [(encode(prompt) + [EOS] * rng.choice([0, 0, 1, 40]), encode(output)) for prompt, output in pairs]
    cut_within = encode("ab😀.")
    texts = in_patched_vllm(detokenize, [*cases, (cut_within[:4], cut_within[4:])])
    assert texts == [*(output for _, output in pairs), "😀."]


def test_a_prompt_of_whole_characters_is_left_alone(in_patched_vllm):
    encode = falling_back_to_bytes().encode
    cases = [(encode("😀" * 5 + "\n" * count), encode("😀.")) for count in range(4)]
    assert in_patched_vllm(detokenize, cases, falling_back_to_bytes) == ["😀."] * 4
