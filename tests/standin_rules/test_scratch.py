"""An intermediate is scratch once its last reader has run."""

import pytest
import torch

from tests.standin_rules.custom_ops import double, double_and_keep, double_into_buffer, lasting
from tests.standin_rules.tensors import ramp
from tests.support.devices import needs_standin

pytestmark = needs_standin


@pytest.fixture
def buffer(standin):
    lasting["buffer"] = torch.ones(6, device="hpu")
    yield lasting["buffer"]
    lasting.clear()


def test_a_view_of_a_lasting_buffer_is_overwritten_after_its_last_reader(standin, buffer):
    def read_twice(x):
        doubled = double_into_buffer(x)
        return (doubled + 1) * doubled.view(2, 2).sum()

    cost = standin.compiled_cost(read_twice, ramp(4))
    assert standin.result.tolist() == [12, 36, 60, 84]
    assert buffer.isnan().tolist() == [True] * 4 + [False] * 2
    assert cost["shared_scratch"] == 1
    (finding,) = standin.findings()
    assert "standin_rules::double_into_buffer" in finding


def test_an_argument_that_an_op_keeps_is_overwritten(standin, buffer):
    def read_after_op(x):
        shifted = x + 1
        return double_and_keep(shifted) + shifted

    assert standin.compiled_cost(read_after_op, ramp(4))["shared_scratch"] == 1
    assert lasting["kept"].isnan().all()


def test_a_fresh_result_is_not_shared(standin):
    assert standin.compiled_cost(lambda x: double(x).view(2, 2) + 1, ramp(4))["shared_scratch"] == 0
    assert standin.result.tolist() == [[1, 3], [5, 7]]


@pytest.mark.parametrize(
    ("function", "options"),
    [
        pytest.param(lambda x: double_into_buffer(x) + 1, {"enable_synapse_input_reuse": False}, id="option off"),
        pytest.param(lambda x: ((doubled := double_into_buffer(x)) + 1, doubled), {}, id="returned"),
        pytest.param(lambda x: double(double_into_buffer(x)), {}, id="eager reader"),
    ],
)
def test_what_is_left_alone(standin, buffer, function, options):
    assert standin.compiled_cost(function, ramp(4), **options)["shared_scratch"] == 0
    assert buffer.tolist() == [0, 2, 4, 6, 1, 1]


def test_old_software_reuses_nothing(standin, buffer, monkeypatch):
    monkeypatch.setenv("STANDIN_SOFTWARE", "1.19.0")
    standin.compiled_cost(lambda x: double_into_buffer(x) + 1, ramp(4))
    assert buffer.tolist() == [0, 2, 4, 6, 1, 1]
