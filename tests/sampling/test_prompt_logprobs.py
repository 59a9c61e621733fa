import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.toy import WIDTH, Toy, plan, request, toy_runner

VOCABULARY = 30_000


def wide_toy():
    model = Toy()
    model.head = nn.Linear(WIDTH, VOCABULARY).requires_grad_(False)
    return model


@pytest.fixture
def runner(device, monkeypatch):
    """Its limit on logprobs is the whole vocabulary, and it notes each copy to the host."""
    runner = toy_runner(device, model=wide_toy(), max_logprobs=VOCABULARY)
    runner.copies = []
    download = device.download

    def noted(tensor):
        copy = download(tensor)
        runner.copies.append(weakref.ref(copy))
        return copy

    monkeypatch.setattr(device, "download", noted)
    return runner


def held_bytes(runner):
    gc.collect()
    return sum(copy().tensor.nbytes for copy in runner.copies if copy() is not None)


def run(runner, step):
    runner.execute_model(step)
    return runner.sample_tokens()()


@pytest.mark.parametrize("wanted", [0, 21, 1000, VOCABULARY])
def test_memory_follows_what_was_asked_for(runner, wanted):
    tokens = [number % 50 for number in range(100)]
    asking = request("a", tokens, prompt_logprobs=wanted, logprobs=wanted)
    run(runner, plan([asking], {"a": range(1, 8)}, a=(0, 96)))
    assert 0 < held_bytes(runner) <= 128 * (200 + 64 * wanted)

    result = run(runner, plan(a=(96, 4)))
    assert held_bytes(runner) == 0
    expected = wide_toy().plain_logits(tokens).log_softmax(-1).topk(wanted).values
    actual = np.concatenate((result.prompt_logprobs["a"].values, result.logprobs.values))[:, 1:]
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=1e-3, rtol=0)


def test_a_request_that_is_aborted_in_mid_prompt_leaves_nothing(runner):
    run(runner, plan([request("a", [1] * 20, prompt_logprobs=0)], {"a": [1, 2]}, a=(0, 10)))
    assert held_bytes(runner) > 0
    runner.execute_model(plan(released=["a"]))
    assert held_bytes(runner) == 0
