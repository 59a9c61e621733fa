"""A replayed launch must never give another result than Dynamo would."""

import collections
import dataclasses
import logging
import random

import pytest
import torch
from torch import nn

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.compile.watch import Watch

OFFSET = 0
CONTEXT = None


@dataclasses.dataclass(frozen=True)
class Context:
    bias: torch.Tensor
    label: str = "same"


class Helper:
    factor = 2

    def scale(self, x):
        return x * self.factor


class OtherHelper:
    def scale(self, x):
        return x / 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0, 3.0]), requires_grad=False)
        self.table = torch.tensor([5.0, 7.0])
        self.negate = False
        self.terms = [1, 2]
        self.queue = collections.deque([1])
        self.named = {"last": 0}
        self.helper = Helper()
        self.inner = nn.ReLU()

    def forward(self, x):
        # Dynamo decides these two while tracing, so a graph is right only for what it was traced with.
        x = x + x.is_contiguous() + (self.table.dtype == torch.float64) + (x.dtype == torch.float64)
        x = self.helper.scale(self.inner(x * self.weight + self.table))
        x = x + sum(self.terms) + self.named["last"] + OFFSET + getattr(self, "late", 0) + torch.is_grad_enabled()
        x = x + len(self.queue)
        return -x if self.negate else x


@pytest.fixture
def compiler(cpu):
    torch._dynamo.reset()
    return Compiler(cpu)


def replaying(compiler, function, *arguments, context=None):
    region = compiler.compile(function, context)
    for _ in range(3):
        region(*arguments)
    assert region.replayed_calls == 2
    return region


CHANGES = {
    "a tensor attribute": lambda layer, patch: patch.setattr(layer, "table", layer.table + 1),
    "a parameter": lambda layer, patch: setattr(layer, "weight", nn.Parameter(layer.weight + 1, False)),
    "an attribute's dtype, in place": lambda layer, patch: setattr(layer.table, "data", layer.table.double()),
    "a flag": lambda layer, patch: patch.setattr(layer, "negate", not layer.negate),
    "a new attribute": lambda layer, patch: patch.setattr(layer, "late", 9, raising=False),
    "a list's length": lambda layer, patch: layer.terms.append(3),
    "a list's item": lambda layer, patch: layer.terms.__setitem__(0, layer.terms[0] + 1),
    "a deque's length": lambda layer, patch: layer.queue.append(1),
    "an object's first attribute": lambda layer, patch: setattr(layer.helper, "scale", torch.neg),
    "a dict's item": lambda layer, patch: layer.named.update(last=layer.named["last"] + 1),
    "a submodule": lambda layer, patch: setattr(layer, "inner", nn.Tanh()),
    "an object's class": lambda layer, patch: setattr(layer.helper, "__class__", OtherHelper),
    "a class attribute": lambda layer, patch: patch.setattr(Helper, "factor", Helper.factor + 1),
    "a module's function": lambda layer, patch: patch.setattr(torch.nn.functional, "relu", lambda x, inplace: -x),
    "a global": lambda layer, patch: patch.setitem(globals(), "OFFSET", OFFSET + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_the_function_reads_is_seen_and_replay_resumes(compiler, monkeypatch, change):
    layer = Layer()
    x = torch.ones(2, 2)
    region = replaying(compiler, layer.forward, x)
    before = region(x)
    CHANGES[change](layer, monkeypatch)
    assert not torch.equal(layer(x), before)
    for _ in range(2):
        assert torch.equal(region(x), layer(x))
    assert region.replayed_calls == 4


@pytest.mark.parametrize("other", [torch.ones(2, 2).double(), torch.ones(2, 2).t()], ids=["dtype", "strides"])
def test_an_argument_of_the_same_shape_is_not_taken_for_the_same(compiler, other):
    layer = Layer()
    assert torch.equal(replaying(compiler, layer.forward, torch.ones(2, 2))(other), layer(other))


def test_torchs_config_is_seen(compiler):
    """Newer torch keeps it in context variables."""

    def by_config(x):
        return x + len(torch.compiler.config.cache_key_tag)

    x = torch.zeros(2)
    region = replaying(compiler, by_config, x)
    with torch.compiler.config.patch(cache_key_tag="abc"):
        assert region(x).tolist() == [3, 3]


def test_torchs_own_state_is_seen(compiler):
    layer = Layer()
    region = replaying(compiler, layer.forward, torch.ones(2, 2))
    with torch.no_grad():
        assert torch.equal(region(torch.ones(2, 2)), layer(torch.ones(2, 2)))


def test_a_closure_and_equal_values_of_other_types_are_seen(compiler):
    factor = 2

    def function(x, switch):
        return x * factor + isinstance(switch, bool)

    region = replaying(compiler, function, torch.ones(2), 1)
    assert region(torch.ones(2), True)[0] == 3
    factor = 5
    assert region(torch.ones(2), 1)[0] == 5


def test_arguments_and_the_contexts_tensors_are_fresh_on_each_replay(compiler, monkeypatch):
    region = compiler.compile(lambda pair, *, n: (pair[0] * pair[1] + CONTEXT.bias + n, None), lambda: CONTEXT)
    for value in range(8):
        pair = (torch.full((2 + value % 2, 2), float(value)), torch.full((2,), value + 1.0))
        monkeypatch.setitem(globals(), "CONTEXT", Context(torch.full((2,), -float(value))))
        result, nothing = region(pair, n=1)
        assert torch.equal(result, pair[0] * pair[1] + CONTEXT.bias + 1)
        assert nothing is None
    assert region.replayed_calls == 6


def test_an_argument_that_is_returned_as_it_is_is_fresh_too(compiler):
    region = replaying(compiler, lambda x, y: (x + 1, y), torch.ones(2), torch.ones(2))
    fresh = torch.zeros(2)
    assert region(torch.ones(2), fresh)[1] is fresh


def test_an_attribute_of_an_argument_is_never_frozen(compiler):
    region = compiler.compile(lambda x: x * getattr(x, "factor", 2))
    x = torch.ones(2)
    assert [int(region(x)[0]) for _ in range(3)] == [2, 2, 2]
    x.factor = 5
    assert region(x)[0] == 5


def test_a_plain_field_of_the_context_is_never_frozen(compiler, monkeypatch):
    region = compiler.compile(lambda x: x + len(CONTEXT.label), lambda: CONTEXT)
    for label in ("a", "a", "a", "abc"):
        monkeypatch.setitem(globals(), "CONTEXT", Context(torch.ones(2), label))
        assert region(torch.zeros(2))[0] == len(label)


def test_an_argument_that_was_once_an_attribute_too_stays_apart_from_it(compiler):
    layer = Layer()
    region = compiler.compile(lambda x: x + layer.table)
    for x in (layer.table, layer.table, layer.table, torch.zeros(2)):
        assert torch.equal(region(x), x + layer.table)


def test_a_result_that_is_stored_and_returned_is_stored_each_time(compiler):
    kept = {}

    def stores(x):
        kept["result"] = x + 1
        return kept["result"]

    def stores_globally(x):
        global CONTEXT
        CONTEXT = x + 1
        return CONTEXT

    storing = compiler.compile(stores)
    storing_globally = compiler.compile(stores_globally)
    for value in range(4):
        assert storing(torch.full((2,), float(value))) is kept["result"]
        assert storing_globally(torch.full((2,), float(value))) is CONTEXT


def test_a_graph_break_stops_the_replay_of_its_own_function_alone_and_is_logged(compiler, caplog):
    caplog.set_level(logging.INFO, "vllm.gaudi")
    seen = []
    note = torch.compiler.disable(lambda: seen.append(1))

    def breaks(x):
        doubled = x * 2
        note()
        return doubled

    breaking = compiler.compile(breaks)
    for _ in range(4):
        breaking(torch.ones(2))
    assert len(seen) == 4
    assert caplog.text.count("breaks goes through Dynamo's guards") == 1
    replaying(compiler, lambda x: x + 1, torch.ones(2))


@pytest.mark.parametrize(
    ("change", "difference"), [("a flag", "another graph"), ("a tensor attribute", "other inputs")]
)
def test_the_verifying_mode_catches_a_replay_that_would_be_wrong(cpu, monkeypatch, change, difference):
    layer = Layer()
    region = replaying(Compiler(cpu, verify_replay=True), layer.forward, torch.ones(2, 2))
    monkeypatch.setattr(Watch, "holds", lambda self: True)
    CHANGES[change](layer, monkeypatch)
    with pytest.raises(RuntimeError, match=f"A replay of Layer.forward is wrong: Dynamo chose {difference}"):
        region(torch.ones(2, 2))


def test_random_calls_and_changes_of_layers_that_share_a_graph(compiler, monkeypatch):
    rng = random.Random(0)
    layers = [Layer(), Layer()]
    regions = [compiler.compile(layer.forward) for layer in layers]
    for _ in range(150):
        which = rng.randrange(2)
        if rng.random() < 0.1:
            rng.choice(list(CHANGES.values()))(layers[which], monkeypatch)
        x = torch.randn(rng.choice([2, 3]), 2)
        torch.testing.assert_close(regions[which](x), layers[which](x))
    assert sum(region.replayed_calls for region in regions) > 75
