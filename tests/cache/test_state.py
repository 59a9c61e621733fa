"""A row's state is its request's alone, and long runs work as a loop over their tokens does."""

from dataclasses import replace

import pytest
import torch

from tests.runner.test_runner import assert_right, hybrid_runner, serve
from tests.support.devices import load_bridge, needs_standin
from tests.support.toy import LIMITS, VOCABULARY, forward_logits, plan, request, toy_runner
from tests.support.toy_hybrid import GROUP_WINDOWS, STATE_KINDS, Hybrid
from vllm_gaudi.cache.state import rows
from vllm_gaudi.cache.state.layer import state_layers

PROMPT = [1, 2, 3, 4, 5, 6]
SPOILER = 13


def step(admitted=(), blocks=None, released=(), **steps):
    """Each cache group gets blocks of its own: those given, times the number of groups, plus its own number."""
    count = len(GROUP_WINDOWS)
    by_group = {
        name: [[block * count + group for block in ids] for group in range(count)]
        for name, ids in (blocks or {}).items()
    }
    return replace(plan(admitted, None, released, **steps), new_blocks=by_group)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", STATE_KINDS)
def test_one_requests_nan_reaches_no_neighbour_and_no_later_user_of_its_row(device, kind, dtype):
    def others_logits(value):
        model = Hybrid([kind])
        model.embed.weight[SPOILER, 0] = value
        runner = toy_runner(device, limits=replace(LIMITS, max_rows=3), **model.runner_parts(device, dtype))
        admitted = [request("bad", [SPOILER] * 40), request("good", PROMPT * 2), request("worse", [SPOILER] * 9)]
        blocks = {"good": [1], "bad": [2, 3, 4], "worse": [5]}
        later = [request("one", [7]), request("long", PROMPT)]
        steps = [  # with the good tokens of each
            (step(admitted, blocks, bad=(0, 30), good=(0, 4), worse=(0, 3)), slice(30, 34)),
            (step(good=(4, 1), bad=(30, 1), worse=(3, 1)), slice(1)),
            (step(good=(5, 1), bad=(31, 5), worse=(4, 1)), slice(1)),
            (step(bad=(36, 1), good=(6, 3)), slice(1, 4)),
            (step(later, {"one": [2], "long": [5]}, ["bad", "worse"], one=(0, 1), long=(0, 5)), slice(6)),
            (step(long=(5, 1), good=(9, 1)), slice(2)),
        ]
        logits = [forward_logits(runner, model, each) for each, _ in steps]
        assert logits[0][:30].isfinite().all() == (value == 0)
        return torch.cat([each[good] for each, (_, good) in zip(logits, steps, strict=True)])

    assert torch.equal(others_logits(torch.nan), others_logits(0))


@pytest.mark.parametrize("kind", STATE_KINDS)
@pytest.mark.parametrize("repeating", [pytest.param(False, marks=pytest.mark.slow), True])
def test_long_runs_match_the_plain_loop(device, kind, repeating):
    """The second chunk also takes attention with sinks through its slices. Equal keys are a delta net's hard case."""
    length = 2700
    model = Hybrid([kind], length)
    tokens = torch.randint(1 if repeating else VOCABULARY, (length,)).tolist()
    model.places.weight.mul_(not repeating)
    expected = model.plain_logits(tokens)

    limits = replace(LIMITS, max_tokens=2400, max_length=length, gather_blocks=200)
    runner = toy_runner(device, limits=limits, blocks=520, **model.runner_parts(device))
    steps = [
        step([request("a", tokens)], {"a": range(1, 170)}, a=(0, 300)),
        step(a=(300, 2334)),
        step(a=(2634, 1)),
        step(a=(2635, 65)),
    ]
    actual = torch.cat([forward_logits(runner, model, each) for each in steps])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@needs_standin
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_all_rows_advance_in_place_when_most_decode(card, monkeypatch, compiled):
    monkeypatch.setattr(rows, "IN_PLACE_BYTES", 0)
    load_bridge()._compile.clear_findings()
    runner = hybrid_runner(card, compiled=compiled)
    assert {layer.spec.in_place_from for layer in state_layers(runner.forward._model.module)} == {3, None}
    assert_right(serve(runner, 1, windows=GROUP_WINDOWS), model=Hybrid())
    assert not compiled or load_bridge()._compile.findings() == []
