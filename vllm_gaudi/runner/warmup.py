"""Synthetic steps through the real stages: one small request, padded to each shape, writing only to block 0."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vllm_gaudi.compile.compiler import traces
from vllm_gaudi.log import logger
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.layout import Shape
from vllm_gaudi.step.types import Options, Request, StepPlan

_NAME = "warm-up"
_EVERY_GRAPH = Options(temperature=1.0, top_p=0.9, seed=0, presence_penalty=0.1, logprobs=0, prompt_logprobs=0)


def every_step(buckets: Buckets) -> list[list[Shape]]:
    """Steps that cover every reachable shape. Within one list, steps differ only in their sizes, smallest first."""
    tokens, group = buckets.tokens[0], buckets.blocks[:1]
    tiles = buckets.tile_shapes()
    return [
        [Shape(size, groups=group) for size in buckets.tokens],
        [Shape(tokens, groups=group, tiles=(tile,)) for tile in tiles],
        [Shape(tokens, groups=(blocks,)) for blocks in buckets.blocks],
        [Shape(rows, blocks=blocks) for rows, blocks in buckets.decode_shapes()],
        [Shape(tokens, samples, groups=group, tiles=(tiles[0],)) for samples in buckets.rows],
    ]


def largest_steps(buckets: Buckets) -> list[Shape]:
    """The steps that need the most memory."""
    tiles = buckets.tile_shapes()
    widest = max(tiles, key=lambda tile: (tile[0] * tile[1], tile[0]))
    longest = max(tiles, key=lambda tile: tile[::-1])
    rows, blocks = buckets.rows[-1], buckets.blocks[-1]
    return [Shape(buckets.tokens[-1], rows, 0, (blocks,), (widest, longest)), Shape(rows, blocks=blocks)]


@torch.inference_mode()
def upload_constants(runner: Runner) -> None:
    """What each bucket keeps on the device from its first step on, so that it can be counted before then."""
    buckets = runner.buckets
    axes = {
        "tokens": buckets.tokens + buckets.rows,
        "blocks": buckets.blocks + buckets.context,
        "queries": buckets.queries,
        "samples": buckets.rows,
    }
    for axis, sizes in axes.items():
        for size in sizes:
            runner.compiler.ruler(size, axis)
    for rows in buckets.rows:
        runner.sample.open_mask(rows)


def run_step(runner: Runner, shape: Shape) -> None:
    # A step that samples has a prompt of two tokens to score. Any other stops after the first of them.
    count = 2 if shape.samples else 1
    runner.execute_model(_plan([0, 0], count, _EVERY_GRAPH if shape.samples else Options()), shape)
    runner.sample_tokens()()
    runner.execute_model(StepPlan(released=[_NAME]))


def probe(runner: Runner) -> Tensor:
    """The final hidden states, on the host, of a short prompt of varied tokens."""
    limits = runner.buckets.limits
    count = min(16, limits.block_size, limits.max_length, limits.max_tokens)
    tokens = np.random.default_rng(0).integers(runner.sample.config.vocabulary, size=count).tolist()
    try:
        runner.execute_model(_plan(tokens, count, Options()))
        assert runner.pending is not None
        return runner.pending.states.cpu()[:count].clone()
    finally:
        runner.execute_model(StepPlan(released=[_NAME]))


def _plan(tokens: Sequence[int], count: int, options: Options) -> StepPlan:
    request = Request(_NAME, np.array(tokens), len(tokens), options)
    return StepPlan(admitted=[request], new_blocks={_NAME: [0, 0]}, ids=[_NAME], starts=[0], counts=[count])


def warm_up(runner: Runner, show_progress: bool = True) -> None:
    """A card runs every shape. The CPU compiles nothing per shape, so it leaves a list once a size traces nothing."""
    device, started = runner.compiler.device, time.perf_counter()
    lists, ran = every_step(runner.buckets), 0
    if not device.compiles_per_shape:  # there, no graph sees the sizes of attention
        lists = [list({(shape.tokens, shape.samples): shape for shape in steps}.values()) for steps in lists]
    with tqdm(total=sum(map(len, lists)), desc="Warming up", unit="step", disable=not show_progress) as progress:
        for steps in lists:
            for index, shape in enumerate(steps):
                before = traces()
                run_step(runner, shape)
                ran += 1
                if not device.compiles_per_shape and index and traces() == before:
                    progress.update(len(steps) - index)
                    break
                progress.update()
    device.synchronize()
    seconds = time.perf_counter() - started
    logger.info("Warm-up done on %s: %d steps and %d graphs in %.1f s.", device.type, ran, traces(), seconds)
