"""Steps of one made-up request, through the real stages. They write only to block 0, which no request owns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.step.options import Options
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import ExtraLaunch, Hidden, Request, StepPlan

_REQUEST_ID = "warm-up"


def run_shape(runner: Runner, shape: Shape) -> None:
    """Runs every graph that a step of this shape can need, and waits for them."""
    if not shape.samples:
        _run(runner, shape, Options(), length=1)  # stops in mid-prompt
        return
    for options in runner.head.warmup_options(shape):
        _run(runner, shape, options, length=2)


def run_across_ranks(runner: Runner, shape: Shape) -> None:
    """Runs a step that the ranks hand on to each other, as they do a request's. All of them must call this."""
    _run(runner, shape, Options(), length=2, alone=False)


def _run(runner: Runner, shape: Shape, options: Options, length: int, alone: bool = True) -> None:
    with _planned(runner, [0, 0], options, 0, length) as plan:
        runner.execute_model(replace(plan, stays_on_rank=alone), shape)
        runner.sample_tokens()
        runner.device.synchronize()


@torch.inference_mode()
def run_launch(runner: Runner, launch: ExtraLaunch) -> None:
    with runner.model_scope():
        launch.run()
    runner.device.synchronize()
    runner.monitor.recipes.add(launch.recipe)


def _all_states(hidden: Hidden) -> Tensor:
    length = hidden.batch.num_tokens
    return torch.cat([states.cpu()[:length].flatten(1) for states in (hidden.states, *hidden.inner_states)], dim=1)


def probe(runner: Runner, states_of: Callable[[Hidden], Tensor] = _all_states) -> Tensor:
    """Gives the states, on the host, that the model makes of a short prompt of varied tokens."""
    limits = runner.buckets.limits
    length = min(16, limits.block_size, limits.longest_chunk)
    token_ids = np.random.default_rng(0).integers(runner.head.vocabulary, size=length).tolist()
    return _forward(runner, token_ids, 0, states_of)


def run_last_position(runner: Runner) -> None:
    length = runner.buckets.limits.max_length
    _forward(runner, [0] * length, length - 1, _all_states)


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
            stays_on_rank=True,
        )
    finally:
        runner.prepare(StepPlan(released=[_REQUEST_ID]))
