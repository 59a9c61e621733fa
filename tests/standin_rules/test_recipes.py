"""What makes a new recipe, and what a launch is counted to move."""

import pytest
import torch

from tests.standin_rules.tensors import bucketed, indices, ramp
from tests.support.devices import needs_standin

pytestmark = needs_standin


def test_a_recipe_is_keyed_by_shape_and_offset(standin):
    compiled = standin.compile(lambda x: (x + 1).exp())
    whole = ramp(8)
    parts = (whole[:4], whole[:4], whole[:5], whole[1:5])
    costs = [standin.cost(compiled, bucketed(part)) for part in parts]
    assert [cost["recipes"] for cost in costs] == [1, 0, 1, 1]
    assert [cost["recipe_ops"] for cost in costs] == [2, 0, 2, 2]


def test_a_recipe_is_keyed_by_the_value_of_a_symbolic_int(standin):
    options = {"force_static_compile": True}
    compiled = torch.compile(lambda x, bound: x.clamp(max=bound), backend="hpu_backend", dynamic=True, options=options)
    x = ramp(8)
    costs = [standin.cost(compiled, x, bound) for bound in (3, 4, 3)]
    assert [cost["graphs"] for cost in costs] == [1, 0, 0]
    assert [cost["recipes"] for cost in costs] == [1, 1, 0]


@pytest.mark.parametrize(
    ("function", "elements", "heavy_elements"),
    [
        pytest.param(lambda table, at: table + table, 3 * 64, 0, id="elementwise"),
        pytest.param(lambda table, at: table + table[0].expand(8, 8), 2 * 64 + 8, 0, id="broadcast"),
        pytest.param(lambda table, at: table @ table, 3 * 64, 3 * 64, id="product"),
        pytest.param(lambda table, at: table.index_select(0, at), 2 * 16, 2 * 16, id="gather"),
        pytest.param(lambda table, at: table.view(-1), 0, 0, id="view"),
    ],
)
def test_bytes(standin, function, elements, heavy_elements):
    for run in (function, standin.compile(function)):
        cost = standin.cost(run, ramp(8, 8), indices(0, 2))
        assert (cost["bytes"], cost["heavy_bytes"]) == (4 * elements, 4 * heavy_elements)
