"""Models with images through the offline engine, against transformers."""

import itertools

import pytest

from tests.support.offline import EAGER, open_llm
from tests.support.processes import isolated
from tests.support.vision import LIMITS, VISION, ask, picture, tiny_vision

SQUARE, OTHER_SQUARE, WIDE, TALL = picture(64, 64), picture(64, 64, seed=1), picture(120, 40), picture(70, 130)
PROMPTS = [
    ("what is this", SQUARE),
    ("only text, beside the others",),
    ("what is this", OTHER_SQUARE),
    ("a long start, so that a chunk would end within the image: " + "ab" * 4, TALL, "and text after it"),
    (WIDE, "twice", WIDE, "and another", SQUARE),
    ("what is this", SQUARE, "with a shared start"),
]
slow = pytest.mark.slow


def ask_under_pressure(folder, prompts, **options):
    """All at once, twice, while the running requests are preempted three times."""
    llm = open_llm(folder, **{**LIMITS, **options})
    at_ready = llm.collective_rpc("compiled")
    engine = llm.llm_engine
    step = engine.step
    steps = itertools.count()

    def step_or_preempt():
        if next(steps) in (2, 9, 20):
            assert engine.reset_prefix_cache(reset_running_requests=True)
        return step()

    engine.step = step_or_preempt
    answers = ask(llm, prompts) + ask(llm, prompts)
    compiled = llm.collective_rpc("compiled") != at_ready
    engine.engine_core.shutdown()
    return answers, compiled


def assert_served(device_type, name, **options):
    folder, judge = tiny_vision(name)
    answers, compiled = isolated(device_type, ask_under_pressure, folder, list(map(judge.prompt, PROMPTS)), **options)
    judge.assert_answers(2 * PROMPTS, answers)
    assert answers[0][2] != pytest.approx(answers[2][2], abs=0.02), "the model does not tell its images apart"
    return compiled


@pytest.mark.parametrize("name", [name if name == "qwen3_vl" else pytest.param(name, marks=slow) for name in VISION])
def test_compiled(device_type, name):
    unpadded = name.startswith("gemma4") and device_type == "hpu"
    assert assert_served(device_type, name) == unpadded


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "gemma4_e4b", "qwen2_5_vl", "qwen3_5"])
def test_eagerly(device_type, name):
    assert_served(device_type, name, **EAGER)
