"""Through the offline LLM class, which shares the patched method with the server."""

import pytest

from tests.support.devices import DEVICES
from tests.support.models import EOS, tiny
from tests.support.offline import SMALL, assert_answers, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt


def offline(folder):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

    llm = open_llm(folder, enforce_eager=True)

    def answer(tokens, **options):
        (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(**options), use_tqdm=False)
        return result.outputs[0]

    crashing = StructuredOutputsParams(regex="\0")
    for options, words in (
        ({"structured_outputs": crashing}, "The grammar"),
        ({"bad_words": ["\ud800"]}, "surrogate"),
        ({"bad_words": [str(number) for number in range(5000)]}, "at most 4096 entries|bad.words"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"allowed_token_ids": ["a"]}, "not supported between"),
    ):
        with pytest.raises(VLLMValidationError, match=words):
            answer([1], **options)
    with pytest.raises(VLLMValidationError, match="vocabulary"):
        answer([-1])
    with pytest.raises(VLLMValidationError, match="float"):
        answer([1.5])
    with pytest.raises(VLLMValidationError, match="The grammar"):
        llm.beam_search([{"prompt_token_ids": [1]}], BeamSearchParams(2, 2, structured_outputs=crashing))

    stuck = answer([1], structured_outputs=StructuredOutputsParams(grammar='root ::= "a" x\nx ::= x'))
    assert stuck.finish_reason == "error"
    assert "no token can follow" in stuck.stop_reason

    reused = StructuredOutputsParams(choice=["a"])
    for _ in range(2):
        assert list(answer([1], structured_outputs=reused).token_ids) == [64, EOS]

    full = answer(prompt(SMALL["max_model_len"] - 3), min_tokens=10, max_tokens=10)
    assert (len(full.token_ids), full.finish_reason) == (3, "length")
    return generate(llm, logprobs=0, extra_args={"tenant": "a"})


def test_the_offline_class_refuses_and_serves_on():
    folder, judge = tiny("llama")
    assert_answers(judge, isolated(DEVICES[0], offline, folder))
