"""Resetting the prefix cache under running requests."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import prompt


def test_requests_keep_their_tokens_and_get_their_prompt_logprobs_once(server):
    jobs = [prompt(1 + 5 * (number % 9), f"reset{number}") for number in range(24)]
    before = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(server.echoed, tokens, 3, logprobs=1) for tokens in jobs]
        for _ in range(40):  # bounded, as a prompt of several steps never ends while resets keep coming
            if all(answer.done() for answer in answers):
                break
            for _ in range(2):
                response = server.http.post("/reset_prefix_cache", params={"reset_running_requests": "true"})
                assert response.status_code == 200
            time.sleep(0.01)
    assert server.metric("vllm:num_preemptions_total") > before
    for tokens, answer in zip(jobs, answers, strict=True):
        output, logprobs = answer.result()
        server.judge.assert_greedy(tokens, output, 3)
        assert logprobs == pytest.approx(server.judge.logprobs(tokens, output), abs=1e-3)
