"""Llama 4 with tuning, in a short context, is among the models of tests/plugin/adopt."""

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, answer_in_batches, assert_answers
from tests.support.processes import isolated


@pytest.mark.slow
def test_a_long_context_does_not_turn_tuning_on():
    folder, judge = tiny("llama4", attn_temperature_tuning=False, max_position_embeddings=40_000)
    session = isolated(DEVICES[0], answer_in_batches, folder, max_model_len=40_000, **EAGER)
    assert_answers(judge, session.answers)
