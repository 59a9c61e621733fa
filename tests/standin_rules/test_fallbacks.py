"""An op or dtype without a kernel runs on the CPU, in a graph or outside."""

import pytest
import torch

from tests.standin_rules.tensors import indices, ramp
from tests.support.devices import load_bridge, needs_standin

pytestmark = needs_standin
# name: (function, a dtype that the card takes, one that it does not)
OPS = {
    "tril": (lambda x, at: x.tril(), torch.int8, torch.int32),
    "tan": (lambda x, at: x.tan(), torch.float32, torch.bfloat16),
    "mm": (lambda x, at: x @ x, torch.float16, torch.int64),
    "lt": (lambda x, at: x < 2, torch.int32, torch.int16),
    "index_add": (lambda x, at: x.index_add(0, at, x[:2]), torch.int32, torch.int64),
    "index_put": (lambda x, at: x.index_put((at,), x[:2]), torch.bfloat16, torch.float16),
    "eq": (lambda x, at: x == x, torch.float16, torch.float8_e4m3fn),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_dtypes(standin, op, compiled):
    function, supported, unsupported = OPS[op]
    run = standin.compile(function) if compiled else function
    assert standin.cost(run, ramp(3, 3, dtype=supported), indices(0, 2))["cpu_fallbacks"] == 0
    assert standin.findings() == []
    assert standin.cost(run, ramp(3, 3, dtype=unsupported), indices(0, 2))["cpu_fallbacks"] == 1
    (finding,) = standin.findings()
    assert op in finding
    assert f" on {str(unsupported).removeprefix('torch.')}" in finding
    assert __file__ in finding


def test_a_fallback_cuts_the_graph(standin):
    cost = standin.compiled_cost(lambda x: (x + 1).tril() + 1, ramp(3, 3, dtype=torch.int32))
    assert (cost["graph_calls"], cost["eager_ops"]) == (2, 1)


def test_index_select_falls_back_above_five_axes(standin):
    compiled = standin.compile(lambda x, at: x.index_select(0, at))
    assert standin.cost(compiled, ramp(3, 1, 1, 1, 1), indices(0, 2))["cpu_fallbacks"] == 0
    assert standin.cost(compiled, ramp(3, 1, 1, 1, 1, 1), indices(0, 2))["cpu_fallbacks"] == 1


def test_an_op_that_the_compiler_decomposes_falls_back_only_outside_a_graph(standin):
    x = ramp(4, dtype=torch.float16)
    assert standin.cost(torch.logaddexp, x, x)["cpu_fallbacks"] == 1
    assert standin.compiled_cost(lambda x: torch.logaddexp(x, x), x)["cpu_fallbacks"] == 0


def test_without_native_int64_it_counts_as_int32(standin, monkeypatch):
    monkeypatch.setenv("PT_ENABLE_INT64_SUPPORT", "0")
    x = ramp(2, dtype=torch.int64)
    assert standin.cost(x.index_add, 0, x, x)["cpu_fallbacks"] == 0


@pytest.mark.parametrize("compiled", [False, True])
def test_what_no_source_lists_is_unknown_and_no_fallback(standin, compiled):
    def unlisted(x, small):
        return torch.special.i0e(x), small + 1

    run = standin.compile(unlisted) if compiled else unlisted
    assert standin.cost(run, ramp(4), ramp(4, dtype=torch.uint8))["cpu_fallbacks"] == 0
    assert standin.findings() == []
    assert standin.unknown_ops() == ["aten::add on uint8", "aten::special_i0e on float32"]


def test_the_metric_reports_the_fallbacks_of_its_own_block(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_FALLBACKS", "cumsum")
    x = ramp(3, 3, dtype=torch.int32)
    x.triu()
    with load_bridge().hpu.metrics.metric_localcontext("cpu_fallback") as metric:
        x.tril()
        standin.compile(lambda x: x.tril())(x)
        assert dict(metric.stats()) == {"TotalNumber": 3, "FallbackOps": {"tril": 2, "cumsum": 1}}


def test_the_dtype_table_names_each_op_once_and_as_torch_does(standin):
    names = [name for row in load_bridge()._rules.tables.DTYPES["rows"] for name in row["ops"]]
    assert len(names) == len(set(names))
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []
