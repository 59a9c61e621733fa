"""On a real engine, stepped by hand, so that each reset finds a step in flight."""

from types import SimpleNamespace
from unittest import mock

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


def second_reset():
    from vllm.v1.core.sched.scheduler import Scheduler

    from vllm_gaudi.plugin.compat import installed
    from vllm_gaudi.plugin.patches import cache_reset

    if not installed.counts_tokens_to_discard:
        return None
    cache_reset.apply()
    cache_reset.apply()
    request = SimpleNamespace(async_tokens_to_discard=1, num_output_placeholders=1)
    Scheduler.reset_prefix_cache(mock.Mock(running=[request]), reset_running_requests=True)
    return request.async_tokens_to_discard


def test_a_second_reset_adds_to_the_tokens_still_to_drop(in_vllm):
    owed = in_vllm(second_reset)
    if owed is None:
        pytest.skip("this vLLM keeps no such count")
    assert owed == 2
