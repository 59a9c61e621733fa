"""A replayed launch must never give another result than the function would."""

import types

import pytest
import torch

from vllm_gaudi.compile.compiler import Compiler


@pytest.fixture
def compiler(cpu):
    yield Compiler(cpu)
    torch._dynamo.utils.counters["graph_break"].clear()


def replaying(region):
    return any(replay and replay.confirmed for replay in region.replays.values())


def test_arguments_and_declared_state_are_fresh_on_each_replay(compiler):
    step, weight = types.SimpleNamespace(), torch.tensor([2.0, 3.0])
    region = compiler.compile(lambda x, *, n: (x * weight + step.bias + n, None), lambda: (step.bias,))
    for value in range(12):
        x, step.bias, n = torch.full((2 + value % 2, 2), float(value)), torch.full((2,), -float(value)), value // 9
        result, nothing = region(x, n=n)
        assert torch.equal(result, x * weight + step.bias + n) and nothing is None
    assert replaying(region)


def test_state_that_was_not_declared_is_never_frozen(compiler):
    step = types.SimpleNamespace()
    region = compiler.compile(lambda x: x + step.bias)
    for value in range(5):
        step.bias = torch.full((2,), float(value))
        assert region(torch.zeros(2))[0] == value


def test_tensors_inside_containers_are_never_frozen(compiler):
    region, same = compiler.compile(lambda pair: pair[0] + pair[1]), torch.ones(2)
    for other in (same + 0, *[torch.ones(2)] * 3, 5 * same):
        assert torch.equal(region((same, other)), same + other)


def test_stored_results_and_graph_breaks_keep_running(compiler):
    step, seen = types.SimpleNamespace(), []

    def stores(x):
        step.kept = x + 1
        return x * 2

    def breaks(x):
        torch.compiler.disable(lambda: seen.append(1))()
        return x * 2

    storing, breaking = compiler.compile(stores), compiler.compile(breaks)
    for value in range(5):
        storing(torch.full((2,), float(value)))
        assert step.kept[0] == value + 1
    for _ in range(5):
        breaking(torch.ones(2))
    assert len(seen) == 5
