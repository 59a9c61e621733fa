"""Faults that users of other static-shape runners have hit."""

import math
import random
import time
from functools import partial

import pytest

from tests.support.models import EOS
from tests.support.server import prompt, together

pytestmark = pytest.mark.cpu_too


def test_prefix_hits_of_every_length(server):
    for length in (15, 16, 17, 32, 33, 64, 128):
        for repeat in range(3):
            answer = server.post(prompt(length, "prefix"), 4).json()
            server.judge.assert_greedy(prompt(length, "prefix"), answer["choices"][0]["token_ids"], 4)
            cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            assert cached == (16 * ((length - 1) // 16) if repeat else 0)


def test_chunks_with_nothing_to_sample(server):
    for length in (31, 32, 33, 64, 65, 200):
        for count in (1, 8):
            server.assert_right([(prompt(length, count), count)])


def test_preemption_with_a_token_in_flight(server):
    before = server.metric("vllm:num_preemptions_total")
    server.assert_right([(prompt(3, seed), 300) for seed in range(8)], streamed=True)
    assert server.metric("vllm:num_preemptions_total") > before


def test_tokens_are_fed_to_the_right_rows_while_others_come_and_go(server):
    jobs = [(prompt(4, count), count) for count in (3, 9, 40, 120)] + [(prompt(n, "late"), 6) for n in (1, 17, 200)]

    def send(number):
        time.sleep(0.15 * max(0, number - 3))
        return server.stream(*jobs[number])

    for (tokens, count), output in zip(jobs, together(send, range(len(jobs))), strict=True):
        server.judge.assert_greedy(tokens, output, count)


def test_a_seed_does_not_depend_on_neighbours_chunks_or_preemption(server):
    def seeded(salt, seed=7):
        return server.tokens(prompt(50), 90, temperature=0.9, seed=seed, cache_salt=salt)

    alone, before = seeded("alone"), server.metric("vllm:num_preemptions_total")
    assert seeded("alone") == alone  # from the prefix cache, in one short chunk
    crowd = together(
        lambda n: seeded(f"crowd{n}") if n % 2 else server.tokens(prompt(9 + n), 90, temperature=1), range(8)
    )
    assert crowd[1::2] == [alone] * 4
    assert server.metric("vllm:num_preemptions_total") > before
    assert seeded("alone", seed=8) != alone


def test_each_request_keeps_its_own_bias_while_rows_are_reused(server):
    def send(number):
        rng = random.Random(number)
        tokens, count, bias = prompt(rng.randint(1, 40), number), rng.randint(1, 12), {str(number): 100}
        if number % 10 == 3:
            assert set(server.stream(tokens, 200, leave_after=1, logit_bias=bias, min_tokens=100)) == {number}
        elif number % 10 == 7:
            output = server.tokens(tokens, 30, logit_bias={str(EOS): 100}, min_tokens=10, ignore_eos=False)
            assert (len(output), output.index(EOS)) == (11, 10)
        else:
            assert server.tokens(tokens, count, logit_bias=bias) == [number] * count

    together(send, range(200), workers=20)


def test_prompt_and_output_logprobs_together(server):
    prompts = [prompt(length, "echo") for length in (1, 5, 17, 150)]
    calls = [partial(server.echoed, tokens, 4, logprobs=3) for tokens in prompts]
    plain, *answers = together(lambda call: call(), [partial(server.complete, prompt(8), 4), *calls])
    assert plain["logprobs"] is None
    for tokens, (output, logprobs) in zip(prompts, answers, strict=True):
        assert logprobs == pytest.approx(server.judge.logprobs(tokens, output), abs=1e-3)


def test_the_longest_requests_were_warmed(server):
    for length, count in ((499, 1), (490, 10)):
        server.assert_right([(prompt(length), count)])
        server.assert_right([(prompt(length), count)] * 8)
        server.assert_right([(prompt(length, seed), count) for seed in range(1, 9)])
    server.assert_right([(prompt(1), 499)])
    assert server.post(prompt(501), 1).status_code == 400


@pytest.mark.slow
def test_eight_of_the_longest_outputs_at_once(server):
    server.assert_right([(prompt(1, seed), 499) for seed in range(8)])


def test_padding_rows_poison_nothing(server):
    jobs = [prompt(length, "uneven") for length in (1, 200, 9, 2, 90)]
    for size in (3, 5):
        for tokens, answer in zip(
            jobs, together(lambda job: server.complete(job, 6, logprobs=1), jobs[:size]), strict=False
        ):
            assert all(map(math.isfinite, answer["logprobs"]["token_logprobs"]))
            server.judge.assert_greedy(tokens, answer["token_ids"], 6)
