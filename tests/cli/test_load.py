"""The steady state of a load, against a scheduler that goes through it step by step."""

import random

import pytest

from vllm_gaudi.cli.load import Load, Schedule, Speed, seconds_of_a_round


def seconds_of(decodes, prompt_tokens):
    return 0.005 + 1e-4 * decodes + 2e-5 * prompt_tokens


def simulated(load, most_requests, most_tokens):
    """Gives a speed. The clients start at random times, and decodes come first, as in vLLM."""
    rng = random.Random(0)
    starts = sorted(rng.randrange(load.output) for _ in range(load.concurrency))
    running = []  # each the tokens of its prompt and of its answer that are left
    waiting = 0
    seconds = tokens = decoding = later_tokens = 0
    for step in range(40 * load.output + 2000):
        waiting += starts.count(step)
        while waiting and len(running) < most_requests:
            waiting -= 1
            running.append([load.input, load.output])
        decodes = [each for each in running if not each[0]]
        made = len(decodes)
        room = most_tokens - made
        for each in [each for each in running if each[0]]:
            taken = min(room, each[0])
            each[0] -= taken
            room -= taken
            if not each[0]:
                each[1] -= 1
                made += 1
        for each in decodes:
            each[1] -= 1
        waiting += sum(not each[1] for each in running)
        running = [each for each in running if each[1]]
        if step > 4 * load.output + 200:
            took = seconds_of(len(decodes), most_tokens - room - len(decodes))
            seconds += took
            tokens += made
            decoding += took * len(decodes)
            later_tokens += len(decodes)
    to_first_token = (load.concurrency * seconds - decoding) / (tokens - later_tokens)
    return Speed(tokens / seconds, to_first_token, decoding / later_tokens)


@pytest.mark.parametrize(
    "load",
    [
        Load(100, 50, 1),
        Load(5000, 50, 1),
        Load(500, 100, 32),
        Load(4000, 20, 64),
        Load(30, 8, 60),
        Load(900, 60, 300),
        Load(1024, 16, 32),
        Load(1100, 16, 64),
        Load(2048, 128, 64),
    ],
    ids=str,
)
def test_the_speed_is_that_of_a_simulation(load):
    schedule = Schedule.of(load, 64, 2048)
    mixed = schedule.mixed
    assert mixed.decodes + mixed.prompts * mixed.chunk <= 2048 and mixed.decodes + mixed.prompts <= 64
    speed = schedule.speed(
        seconds_of(schedule.decode.decodes, 0), seconds_of(mixed.decodes, mixed.prompts * mixed.chunk)
    )
    right = simulated(load, 64, 2048)
    assert speed.tokens_per_second == pytest.approx(right.tokens_per_second, rel=0.08)
    assert speed.seconds_per_token == pytest.approx(right.seconds_per_token, rel=0.15)
    assert speed.seconds_to_first_token == pytest.approx(right.seconds_to_first_token, rel=0.35)


def test_a_lone_request_waits_for_its_prompt_and_then_for_each_token():
    speed = Schedule.of(Load(4096, 101, 1), 64, 2048).speed(0.01, 0.05)
    assert speed == pytest.approx((101 / 1.1, 0.1, 0.01))


def test_requests_past_the_limit_wait_and_add_nothing():
    full, queued = (Schedule.of(Load(100, 100, clients), 8, 2048).speed(0.01, 0.02) for clients in (8, 16))
    assert queued.tokens_per_second == full.tokens_per_second
    assert queued.seconds_to_first_token == pytest.approx(full.seconds_to_first_token + 800 / full.tokens_per_second)


def test_a_pipeline_overlaps_only_the_steps_of_different_requests():
    assert [Schedule.of(Load(9, 9, clients), 64, 2048, stages=2).in_flight for clients in (1, 8)] == [1, 2]
    assert [seconds_of_a_round([1, 3], in_flight) for in_flight in (1, 2)] == [4, 6]
