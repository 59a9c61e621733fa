"""Graphs are cut at eager ops, and each piece is a launch."""

import pytest
import torch
import torch.distributed as dist

from tests.standin_rules.custom_ops import call_graph, double, double_in_graph, lasting
from tests.standin_rules.tensors import bucketed, indices, ramp
from tests.support.devices import needs_standin
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.ops.packed import ScaledMatrix
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.packing import Packing

pytestmark = needs_standin


def assign_columns(x, columns):
    fresh = x + 1
    fresh[:, columns] = x[:, :2]
    return fresh + 1


# name: (function, recipes launched, eager ops)
GRAPHS = {
    "no eager op": (lambda x, at: (x + 1).softmax(-1), 1, 0),
    "unknown op in the middle": (lambda x, at: double(x + 1) + 1, 2, 1),
    "unknown op at the end": (lambda x, at: double(x + 1), 1, 1),
    "only views after the cut": (lambda x, at: double(x + 1).view(-1), 1, 1),
    "two cuts side by side": (lambda x, at: double(x + 1) + double(x + 2), 2, 2),
    "two cuts in a row": (lambda x, at: double(double(x + 1) + 1) + 1, 3, 2),
    "namespace custom_op": (lambda x, at: double_in_graph(x + 1) + 1, 1, 0),
    "index": (lambda x, at: (x + 1)[at] + 1, 1, 0),
    "index after a whole axis": (lambda x, at: (x + 1).view(1, 3, 4)[:, at] + 1, 2, 1),
    "index_put after a whole axis": (assign_columns, 2, 1),
    "permute of floats": (lambda x, at: (x + 1).permute(1, 0) + 1, 1, 0),
    "permute of int64": (lambda x, at: x.long().permute(1, 0) + 1, 2, 1),
    "NaN scalar": (lambda x, at: x.masked_fill(x > 1, torch.nan) + 1, 2, 1),
    "cond": (lambda x, at: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1, 2, 1),
    "through the host": (lambda x, at: (x + 1).cpu().to("hpu") + 1, 2, 0),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_launches(standin, graph):
    function, recipes, eager_ops = GRAPHS[graph]
    cost = standin.compiled_cost(function, ramp(3, 4), indices(0, 2))
    assert (cost["graph_calls"], cost["recipes"], cost["eager_ops"]) == (recipes, recipes, eager_ops)
    expected = function(ramp(3, 4), indices(0, 2))
    torch.testing.assert_close(standin.result.cpu(), expected.cpu(), equal_nan=True)


def test_index_is_always_eager_on_old_software(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_SOFTWARE", "1.19.0")
    cost = standin.compiled_cost(lambda x, at: (x + 1)[at] + 1, ramp(3, 4), indices(0, 2))
    assert (cost["graph_calls"], cost["eager_ops"]) == (2, 1)


def test_an_unknown_op_may_launch_graphs(standin, monkeypatch):
    inner = standin.compile(lambda x: x.exp().log())
    monkeypatch.setitem(lasting, "graph", inner)
    outer = standin.compile(lambda x: call_graph(x + 1) + 1)
    x = ramp(4)
    inner(x)
    cost = standin.cost(outer, x)
    assert (cost["graph_calls"], cost["eager_ops"]) == (3, 0)
    assert cost["recipe_ops"] == 2


@pytest.fixture
def one_rank(standin):
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_collectives_are_eager(standin, one_rank):
    def layer(x):
        for _ in range(2):
            x = x + 1
            dist.all_reduce(x)
        return x

    cost = standin.compiled_cost(layer, ramp(4))
    assert (cost["graph_calls"], cost["eager_ops"]) == (2, 2)
    assert standin.result.tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: double(x + 1), id="unknown op"),
        pytest.param(lambda x: x + x.shape[0], id="hidden upload"),
        pytest.param(lambda x: (x + 1)[1:], id="view that leaves"),
    ],
)
def test_without_eager_fallback_eager_ops_are_rejected(standin, function):
    with pytest.raises(Exception, match="use_eager_fallback is off"):
        standin.compile(function, use_eager_fallback=False)(bucketed(ramp(4)))


def test_the_variable_rejects_eager_ops_unless_the_option_allows_them(standin, monkeypatch):
    monkeypatch.setenv("PT_HPU_USE_EAGER_FALLBACK", "0")
    assert standin.compile(lambda x: x + 1)(ramp(2)).tolist() == [1, 2]
    assert standin.compile(lambda x: double(x), use_eager_fallback=True)(ramp(2)).tolist() == [0, 2]
    with pytest.raises(Exception, match="standin_rules::double"):
        standin.compile(lambda x: double(x))(ramp(2))


@pytest.mark.parametrize(("reshaped", "views"), [(False, 0), (True, 1)])
def test_a_view_that_enters_a_collective_is_found(standin, one_rank, reshaped, views):
    def layer(x):
        x = (x + 1).reshape(2, 2) if reshaped else x + 1
        dist.all_reduce(x)
        return x + 1

    assert standin.compiled_cost(layer, ramp(2, 2))["collective_views"] == views
    assert sum("view into a collective: aten::view" in line for line in standin.findings()) == views


@pytest.mark.parametrize("block_kernel", [None, "product"])
def test_our_fp8_products_enter_a_collective_as_they_are(standin, one_rank, block_kernel):
    packing = Packing("hpu", torch.bfloat16, True, fp8_kernel=True, block_kernel=block_kernel)
    layout = formats.fp8((4, 4) if block_kernel else formats.PER_CHANNEL, "dynamic")
    matrix = packing(layout, ScaledMatrix(torch.ones(8, 8).to(FP8), torch.ones(8, 2 if block_kernel else 1)))

    def layer(x):
        x = matrix.linear(x)
        dist.all_reduce(x)
        return x + 1

    assert standin.compiled_cost(layer, ramp(2, 8).bfloat16())["collective_views"] == 0
