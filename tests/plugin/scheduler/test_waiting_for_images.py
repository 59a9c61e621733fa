"""Requests that sit out steps, because the encoder cache has no room for their next image."""

import random

import pytest

from tests.support.adapters import make_adapter
from tests.support.devices import DEVICES
from tests.support.heads import head
from tests.support.offline import EAGER, open_llm
from tests.support.processes import isolated
from tests.support.stepping import Job, run_jobs
from tests.support.vision import LIMITS, VisionJudge, picture, tiny_vision


def answer(folder, rounds, **options):
    llm = open_llm(folder, **LIMITS, **options)
    return [each for jobs in rounds for each in run_jobs(llm, jobs, most_steps=300)]


@pytest.mark.parametrize("drafts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_neighbouring_images_never_wait_for_each_other(drafts):
    folder, judge = tiny_vision("gemma3")  # its cache holds two images, whose places share a line break
    rng = random.Random(0)
    images = [picture(50, 50, seed) for seed in range(5)]
    rounds = [[("a" * rng.randint(1, 20), *rng.sample(images, 3)) for _ in range(4)] for _ in range(6)]
    jobs = [[Job(0, judge.prompt(parts)) for parts in prompts] for prompts in rounds]
    options = {"speculative_config": head("eagle").asked} if drafts else {}
    answers = isolated(DEVICES[0], answer, folder, jobs, **options, **EAGER)
    judge.assert_answers([parts for prompts in rounds for parts in prompts], answers)


def test_a_request_that_waits_for_an_image_keeps_its_adapters_slot():
    folder, base = tiny_vision("qwen3_vl")
    adapters = [make_adapter(base, targets=r".*language_model.*\.[qv]_proj", seed=seed) for seed in (0, 1)]
    prompts = [("a", picture(64, 64), picture(96, 96, 1)), ("b" * 30,)]  # a step ends between the two images
    rounds = [
        [
            Job(step, base.prompt(parts), adapter=path)
            for step, parts, (path, _) in zip((0, delay), prompts, adapters, strict=True)
        ]
        for delay in range(4)
    ]
    options = {"enable_lora": True, "max_loras": 1, "enable_prefix_caching": False}
    answers = isolated(DEVICES[0], answer, folder, rounds, **options, **EAGER)
    for number, (_, adapted) in enumerate(adapters):
        VisionJudge(adapted.model, base.processor).assert_answers([prompts[number]] * 4, answers[number::2])
