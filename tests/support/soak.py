"""Seeded random traffic: lengths, options, shared prefixes, cancels and out-of-range values."""

import collections
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tests.support.models import EOS, VOCABULARY
from tests.support.option_judge import TIE, OptionJudge
from tests.support.server import prompt, together

NEUTRAL = [{}, {}, {"logprobs": 3}, {"echo": True, "logprobs": 1}, {"seed": 5}, {"min_p": 0.2}]
OTHER = [
    {"temperature": 0.8},
    {"temperature": 0.4},
    {"temperature": 0.5, "n": 4},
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
# Each with a pattern for its texts, which max_tokens may cut short.
GRAMMARS = [({"regex": "[a-c]{3,30}"}, "[a-c]{1,30}"), ({"choice": ["yes", "no"]}, "y|ye|yes|n|no")]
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


@dataclass
class Traffic:
    judges: dict  # by adapter; None is the model itself
    fp8_tie: float = 0.0
    other_inputs: Sequence[Callable] = ()  # each is like `send` below, and gets the server and a random generator
    other_share: float = 0.0

    def served(self, choices):
        left_out = {"repetition_penalty"} if self.fp8_tie else set()  # an extreme one magnifies any rounding
        return [options for options in choices if not left_out & set(options)]


def soak(server, requests, seed, traffic):
    """Fails on a wrong answer or an unexpected status. Returns how many requests of each kind it sent."""
    option_judge = OptionJudge(traffic.fp8_tie or TIE)
    neutral = traffic.served(NEUTRAL)
    other = traffic.served(OTHER)

    def send(number):
        """The request's kind, and the checks to run on its answer once the traffic is over."""
        rng = random.Random(f"{seed}-{number}")
        if traffic.other_inputs and rng.random() < traffic.other_share:
            return rng.choice(traffic.other_inputs)(server, rng)
        tokens = prompt(100, rng.randrange(3))[: rng.choice([0, 0, 40, 100])]
        tokens += prompt(min(300, 1 + int(rng.lognormvariate(3, 1.3))), rng.random())
        count = rng.choice([1, 2, rng.randint(1, 40), rng.randint(1, 40)])
        kind = rng.choices(["greedy", "options", "grammar", "cancelled", "refused"], [9, 6, 1, 2, 2])[0]
        if kind in ("options", "grammar"):
            tokens.append(64)  # a letter: vLLM adds a prompt's unfinished last characters to the answer's text
        adapter = rng.choice(list(traffic.judges))
        assert_answer = partial(option_judge.assert_answer, traffic.judges[adapter], tokens, count)
        if kind == "greedy":
            output = server.tokens(tokens, count, model=adapter, **rng.choice(neutral))
            return kind, [partial(assert_answer, {}, output)]
        if kind == "options":
            options = {**rng.choice(other), **rng.choice(other), "seed": rng.getrandbits(32)}
            response = server.post(tokens, count, model=adapter, **options)
            assert response.status_code == 200, (options, response.text)
            outputs = [choice["token_ids"] for choice in response.json()["choices"]]
            assert len(outputs) == options.get("n", 1)
            return kind, [partial(assert_answer, options, output) for output in outputs]
        if kind == "grammar":
            grammar, pattern = rng.choice(GRAMMARS)
            text = server.complete(tokens, count, model=adapter, structured_outputs=grammar)["text"]
            assert re.fullmatch(pattern, text)
        elif kind == "cancelled":
            server.stream(tokens, 90, leave_after=rng.randrange(4), model=adapter, **rng.choice(other))
        else:
            response = server.post(tokens, count, **(bad := rng.choice(REFUSED)))
            assert response.status_code == 400, (bad, response.text)
        return kind, []

    outcomes = together(send, range(requests), workers=16)
    for _, checks in outcomes:
        for check in checks:
            check()
    if not traffic.fp8_tie and traffic.other_share < 1:
        option_judge.assert_odds()
    server.wait_until_idle()
    return collections.Counter(kind for kind, _ in outcomes)
