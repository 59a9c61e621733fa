"""The stages of a pipeline must say what one rank says, which is what transformers says."""

import pytest

from tests.support.devices import DEVICES
from tests.support.families import flags_of
from tests.support.models import tiny
from tests.support.offline import EAGER, answer_under_pressure, assert_answers, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import Server, prompt, until

slow = pytest.mark.slow


def answer(device_type, name, changes=(), **options):
    folder, judge = tiny(name, **dict(changes))
    session = isolated(
        device_type, answer_under_pressure, folder, pipeline_parallel_size=2, **flags_of(name), **options
    )
    assert_answers(judge, session.answers)
    return session


@pytest.mark.parametrize("device_type", [DEVICES[-1], *(pytest.param(each, marks=slow) for each in DEVICES[:-1])])
def test_two_compiled_stages_under_preemption(device_type):
    session = answer(device_type, "llama")
    assert session.compiled_at_end == session.compiled_at_ready
    first, last = session.regions
    assert (first["wrapped"], last["wrapped"]) == (first["in_vllms_code"], 0)
    assert min(first["replayed"] + last["replayed"]) > 0


@slow
@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("llama", {}, {"tensor_parallel_size": 2}),
        ("llama", {}, {"async_scheduling": False}),
        ("gemma3", {}, {}),
        ("gpt2", {}, {}),
        ("deepseek_v3", {}, {}),
        ("qwen3_5", {"num_hidden_layers": 4, "layer_types": ("linear_attention", "full_attention") * 2}, {}),
        ("lfm2", {"num_hidden_layers": 4, "layer_types": ("conv", "full_attention") * 2}, {}),
        ("nemotron_h", {"hybrid_override_pattern": "M*M*"}, {}),
        ("falcon_h1", {}, {}),
        ("gpt_oss", {}, {}),
        ("phimoe", {}, {}),
        ("nanochat", {}, {}),  # a norm without weights stands before and after its layers
        ("granite", {"embedding_multiplier": 3.0}, {"model_impl": "transformers"}),
        ("gpt_bigcode", {}, {}),
    ],
)
def test_other_models_and_layouts(name, changes, options):
    answer(DEVICES[-1], name, changes, **options, **EAGER)


def test_an_error_in_an_earlier_stage_ends_the_server():
    with Server(DEVICES[0], "--pipeline-parallel-size 2 --enforce-eager", env=EAGER["env"]) as server:
        server.ask_workers("break_the_first_stage")
        server.http.timeout = 60
        assert server.post(prompt(5), 3).status_code == 500
        until(lambda: not server.child.family(), 120)
        assert "A rank has failed" in server.child.log


def draw(folder, **options):
    llm = open_llm(folder, **options)
    answers = generate(llm, temperature=1, top_p=0.9, seed=3, presence_penalty=1)
    llm.llm_engine.engine_core.shutdown()
    return answers


@slow
def test_seeded_draws_with_a_penalty_are_those_of_one_rank():
    folder, _ = tiny("llama")
    one, two = (isolated(DEVICES[0], draw, folder, pipeline_parallel_size=stages, **EAGER) for stages in (1, 2))
    assert one == two
