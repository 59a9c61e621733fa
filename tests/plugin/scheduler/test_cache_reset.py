"""On a real engine, stepped by hand, so that each reset finds a step in flight."""

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import COUNT, assert_answers, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt

PROMPTS = [prompt(length) for length in (1, 9, 70)]
RESETS = [{1: 1}, {1: 2}, {2: 2}, {1: 1, 2: 1}, {2: 1, 3: 1, 4: 1}, {6: 2, 7: 2}]  # after which step, how many


def scenario(folder):
    from vllm import SamplingParams

    engine = open_llm(folder, enforce_eager=True).llm_engine
    params = SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    results = []
    for turn, resets in enumerate(RESETS):
        for number, tokens in enumerate(PROMPTS):
            engine.add_request(f"{turn}-{number}", {"prompt_token_ids": tokens}, params)
        for step in range(1, 100):
            results += [result for result in engine.step() if result.finished]
            for _ in range(resets.get(step, 0)):
                assert engine.reset_prefix_cache(reset_running_requests=True)
            if not engine.has_unfinished_requests():
                break
    return [read(result) for result in results]


def read(result):
    def values(tokens, reports):
        return [report[token].logprob for token, report in zip(tokens, reports, strict=True)]

    output = list(result.outputs[0].token_ids)
    answer = (result.prompt_token_ids, output, values(output, result.outputs[0].logprobs))
    return answer, values(result.prompt_token_ids[1:], result.prompt_logprobs[1:])


def test_a_reset_changes_neither_tokens_nor_prompt_logprobs():
    folder, judge = tiny("llama")
    results = isolated(DEVICES[0], scenario, folder)
    assert len(results) == len(RESETS) * len(PROMPTS)
    assert_answers(judge, [answer for answer, _ in results])
    for (tokens, output, _), scored in results:
        assert scored == pytest.approx(judge.logprobs(tokens, output)[: len(tokens) - 1], abs=1e-3)
