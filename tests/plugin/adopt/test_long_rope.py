"""LongRoPE, as Phi-4-mini has it, on both sides of its switch of tables and across it."""

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import COUNT, EAGER, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt
from tests.support.speculation import NGRAMS, by_model

slow = pytest.mark.slow
SWITCH = 48
ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": SWITCH,
    "short_factor": tuple(1 + pair / 20 for pair in range(12)),
    "long_factor": tuple(1.0 + pair for pair in range(12)),
}
# They end before the switch, at it and just past it, begin around it, and begin after it. All share their first blocks.
LENGTHS = (5, SWITCH - COUNT, SWITCH - COUNT + 1, SWITCH - COUNT + 2, SWITCH - 5, SWITCH - 1, SWITCH, SWITCH + 1, 90)
PROMPTS = [(prompt(7) * 13)[:length] for length in LENGTHS]


def phi4_mini():
    sizes = {"original_max_position_embeddings": SWITCH, "max_position_embeddings": 512, "sliding_window": None}
    return tiny("phi3", rope_parameters=tuple(ROPE.items()), partial_rotary_factor=0.75, **sizes)


def answers_and_compiles(folder, **options):
    """The second round finds blocks of both tables in the prefix cache."""
    llm = open_llm(folder, **options)
    at_ready = llm.collective_rpc("compiled")
    answers = generate(llm, PROMPTS, logprobs=0) + generate(llm, PROMPTS[::-1], logprobs=0)
    again = llm.generate([{"prompt_token_ids": each} for each in (PROMPTS[1], PROMPTS[-1])], use_tqdm=False)
    hits = [result.num_cached_tokens for result in again]
    return answers, hits, llm.collective_rpc("compiled") == at_ready


def assert_like_transformers(judge, answers):
    """Each token is judged by a pass of its own, since transformers takes the table by that pass's length."""
    for tokens, output, logprobs in answers:
        assert len(output) == COUNT
        for place, token in enumerate(output):
            expected = judge.logits(tokens + output[:place])[-1].log_softmax(-1)
            assert logprobs[place] == pytest.approx(float(expected[token]), abs=1e-3), (len(tokens), place)
            assert expected.max() - expected[token] < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(EAGER, id="eager"),
        pytest.param({}, id="compiled", marks=slow),
        pytest.param({**EAGER, "speculative_config": NGRAMS}, id="n-grams"),
        pytest.param({**EAGER, "async_scheduling": False}, id="no delay", marks=slow),
        pytest.param({**EAGER, "model_impl": "transformers"}, id="transformers' code", marks=slow),
        pytest.param({**EAGER, "num_gpu_blocks_override": 10}, id="preempted", marks=slow),
    ],
)
def test_each_token_has_the_table_of_transformers(device_type, options):
    folder, judge = phi4_mini()
    answers, hits, compiled_nothing = isolated(device_type, answers_and_compiles, folder, **options)
    assert_like_transformers(judge, answers)
    assert compiled_nothing or options.get("enforce_eager")
    assert "num_gpu_blocks_override" in options or hits == [32, 80]


@slow
def test_a_drafter_of_the_same_kind_changes_no_answer():
    folder, judge = phi4_mini()
    options = {**EAGER, "speculative_config": by_model(folder), "async_scheduling": True}
    assert_like_transformers(judge, isolated(DEVICES[-1], answers_and_compiles, folder, **options)[0])


def short_answers(folder):
    return generate(open_llm(folder, max_model_len=SWITCH), PROMPTS[:2], logprobs=0)


@slow
def test_a_server_that_ends_at_the_switch_has_the_short_table():
    folder, judge = phi4_mini()
    assert_like_transformers(judge, isolated(DEVICES[-1], short_answers, folder))
