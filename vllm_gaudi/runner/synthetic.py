"""Steps of one made-up request, through the real stages. They write only to block 0, which no request owns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.sample import Sample
from vllm_gaudi.step.options import Options
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import Hidden, Request, StepPlan, TowerLaunch

_REQUEST_ID = "warm-up"
_OWN_STATES = attrgetter("states")
_EVERY_GRAPH = Options(temperature=1.0, top_p=0.9, seed=0, presence_penalty=0.1)
_EVERY_DRAFT_GRAPH = (Options(), Options(temperature=1.0, seed=0), Options(temperature=1.0, top_p=0.9, seed=0))


def run_shape(runner: Runner, shape: Shape) -> None:
    """Run every graph that a step of this shape can need, and wait for them."""
    if not shape.samples:
        _run(runner, shape, Options(), length=1)  # stops in mid-prompt
        return
    if not isinstance(runner.sample, Sample):
        _run(runner, shape, Options(), length=2)
        return
    if shape.drafting:
        for options in _EVERY_DRAFT_GRAPH:
            _run(runner, shape, options, length=2)
        return
    for best in runner.sample.config.logprob_buckets:
        _run(runner, shape, replace(_EVERY_GRAPH, logprobs=best, prompt_logprobs=best), length=2)


def run_through_pipeline(runner: Runner, shape: Shape) -> None:
    """All stages together, so that their connections are open before a request needs them."""
    _run(runner, shape, Options(), length=2, alone=False)


def _run(runner: Runner, shape: Shape, options: Options, length: int, alone: bool = True) -> None:
    with _planned(runner, [0, 0], options, 0, length) as plan:
        runner.execute_model(replace(plan, stays_in_stage=alone), shape)
        finish = runner.sample_tokens()
        if isinstance(runner.sample, Sample):
            finish()
        else:  # a pooler's head could not answer this request
            runner.device.synchronize()


@torch.inference_mode()
def run_tower(runner: Runner, launch: TowerLaunch) -> None:
    assert runner.images
    with runner.model_scope():
        runner.images.rehearse(launch)
    runner.device.synchronize()
    runner.monitor.recipes.add(launch.recipe)


def probe(runner: Runner, states_of: Callable[[Hidden], Tensor] = _OWN_STATES) -> Tensor:
    """The final hidden states, on the host, of a short prompt of varied tokens. A drafter may give its own."""
    limits = runner.buckets.limits
    length = min(16, limits.block_size, limits.longest_chunk)
    token_ids = np.random.default_rng(0).integers(runner.sample.config.vocabulary, size=length).tolist()
    return _forward(runner, token_ids, 0, states_of)


def run_last_position(runner: Runner) -> None:
    length = runner.buckets.limits.max_length
    _forward(runner, [0] * length, length - 1, _OWN_STATES)


@torch.inference_mode()
def _forward(runner: Runner, token_ids: Sequence[int], start: int, states_of: Callable[[Hidden], Tensor]) -> Tensor:
    length = len(token_ids) - start
    with _planned(runner, token_ids, Options(), start, length) as plan:
        batch = runner.prepare(plan)
        assert batch is not None
        return states_of(runner.forward(batch)).cpu()[:length]


@contextlib.contextmanager
def _planned(runner: Runner, token_ids: Sequence[int], options: Options, start: int, length: int) -> Iterator[StepPlan]:
    try:
        yield StepPlan(
            admitted=[Request(_REQUEST_ID, np.array(token_ids), len(token_ids), options)],
            new_blocks={_REQUEST_ID: [[0] * runner.buckets.limits.blocks_per_request] * len(runner.cache.groups)},
            request_ids=[_REQUEST_ID],
            num_computed_tokens=[start],
            num_scheduled_tokens=[length],
            stays_in_stage=True,
        )
    finally:
        runner.prepare(StepPlan(released=[_REQUEST_ID]))
