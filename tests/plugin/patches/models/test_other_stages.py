from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, answer_under_pressure, assert_answers
from tests.support.processes import isolated


def test_a_model_that_skips_no_layer_by_itself():
    folder, judge = tiny("granite4", num_hidden_layers=4, layer_types=("mamba", "attention") * 2)
    session = isolated(DEVICES[-1], answer_under_pressure, folder, pipeline_parallel_size=2, **EAGER)
    assert_answers(judge, session.answers)
