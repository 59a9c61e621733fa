"""Seeded random traffic: lengths, options, shared prefixes, cancels and out-of-range values."""

import collections
import random

from tests.support.models import EOS, VOCABULARY
from tests.support.server import prompt, together

NEUTRAL = [{}, {}, {"logprobs": 3}, {"echo": True, "logprobs": 1}, {"seed": 5}, {"min_p": 0.2}]
OTHER = [
    {"temperature": 0.8},
    {"temperature": 2, "top_k": 5},
    {"temperature": 1e-4, "top_p": 1e-9},
    {"temperature": 1, "min_p": 1, "n": 2},
    {"frequency_penalty": -2, "presence_penalty": 2},
    {"repetition_penalty": 1e-60},
    {"repetition_penalty": 1e300},
    {"logit_bias": {"7": 100, "8": -100}},
    {"allowed_token_ids": [1, 2, 3]},
    {"bad_words": ["ab", "c"]},
    {"min_tokens": 1, "stop_token_ids": [5, 6], "ignore_eos": False},
    {"stop": ["e"]},
    {"logprobs": 20, "prompt_logprobs": 0},
]
GRAMMARS = [{"regex": "[a-c]{3,30}"}, {"choice": ["yes", "no"]}]
REFUSED = [
    {"temperature": -1},
    {"top_p": 0},
    {"top_k": 10**30, "temperature": 1},
    {"seed": 2**70},
    {"logprobs": 21},
    {"max_tokens": 10**6},
    {"prompt": [1, VOCABULARY]},
    {"prompt": [-1]},
    {"logit_bias": {str(VOCABULARY): 1}},
    {"allowed_token_ids": [-1]},
    {"repetition_penalty": float("nan")},
    {"allowed_token_ids": [EOS], "min_tokens": 1},
]


def soak(server, requests, seed):
    """Fails on a wrong greedy answer or an unexpected status. Returns how many requests of each kind it sent."""

    def send(number):
        rng = random.Random(f"{seed}-{number}")
        tokens = prompt(100, rng.randrange(3))[: rng.choice([0, 0, 40, 100])]
        tokens += prompt(min(300, 1 + int(rng.lognormvariate(3, 1.3))), rng.random())
        count = rng.choice([1, 2, rng.randint(1, 40), rng.randint(1, 40)])
        kind = rng.choices(["greedy", "options", "grammar", "cancelled", "refused"], [9, 6, 1, 2, 2])[0]
        if kind == "greedy":
            return kind, (tokens, server.tokens(tokens, count, **rng.choice(NEUTRAL)), count)
        if kind == "options":
            assert 1 <= len(server.tokens(tokens, count, **{**rng.choice(OTHER), **rng.choice(OTHER)})) <= count
        elif kind == "grammar":
            assert server.tokens(tokens, count, structured_outputs=rng.choice(GRAMMARS), ignore_eos=False)
        elif kind == "cancelled":
            server.stream(tokens, 90, leave_after=rng.randrange(4), **rng.choice(OTHER))
        else:
            response = server.post(tokens, count, **(bad := rng.choice(REFUSED)))
            assert response.status_code == 400, (bad, response.text)
        return kind, None

    outcomes = together(send, range(requests), workers=16)
    for _, answer in outcomes:
        if answer:
            server.judge.assert_greedy(*answer)
    server.wait_until_idle()
    return collections.Counter(kind for kind, _ in outcomes)
