"""Phi-MoE with a bias is among the models of tests/plugin/adopt."""

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, answer_in_batches, assert_answers
from tests.support.processes import isolated


@pytest.mark.parametrize(
    ("has_bias", "ranks"), [(False, 1), pytest.param(True, 2, marks=pytest.mark.slow)], ids=["none", "on two ranks"]
)
def test_a_heads_bias(has_bias, ranks):
    """Fresh memory is NaN on the stand-in."""
    folder, judge = tiny("phimoe", lm_head_bias=has_bias)
    session = isolated(DEVICES[-1], answer_in_batches, folder, tensor_parallel_size=ranks, **EAGER)
    assert_answers(judge, session.answers)
