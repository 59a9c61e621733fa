"""Runs every shape once, so that no request waits for a compile."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod

import torch

from vllm_gaudi.compile.compiler import count_traces
from vllm_gaudi.log import logger
from vllm_gaudi.runner.progress_log import ProgressLog
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import run_launch, run_shape
from vllm_gaudi.step.shapes import DecodeShape, MixedShape, Recipe, Shape
from vllm_gaudi.step.types import ExtraLaunch

Families = Sequence[Sequence[Shape]]


def every_shape(runner: Runner) -> Families:
    """Gives shapes that between them hold every recipe.

    Those of one family differ only in one recipe: see `own_recipe`.
    """
    part_sizes = list(product(*runner.prepare.step_sizes.values()))
    families = [_with_part_sizes(family, part_sizes) for family in runner.cache.shapes()]
    smallest = families[0][0]
    return [*families, [replace(smallest, samples=samples) for samples in runner.buckets.rows]]


def _with_part_sizes(family: Sequence[Shape], part_sizes: list[tuple[int, ...]]) -> list[Shape]:
    """Only the layers' own recipes depend on them."""

    def is_for_the_layers(shape: Shape) -> bool:
        return len(shape.recipes()) == 1

    return [
        replace(shape, part_sizes=sizes)
        for shape in family
        for sizes in (part_sizes if is_for_the_layers(shape) else part_sizes[:1])
    ]


def extra_launches(runner: Runner) -> list[ExtraLaunch]:
    """The CPU runs the parts' own work as it is, with nothing to compile."""
    if not runner.device.compiles_per_shape:
        return []
    return [launch for part in runner.parts for launch in part.warmup_launches()]


def own_recipe(shape: Shape) -> Recipe:
    """Gives the recipe for whose sake a shape is in `every_shape`, which is its last."""
    return shape.recipes()[-1]


def largest_shapes(runner: Runner) -> list[Shape]:
    """Gives the shapes that need the most memory: of each family the largest, and the one with most blocks."""
    most_tokens = runner.buckets.tokens[-1]
    shapes: list[Shape] = []
    for family in every_shape(runner):
        widest = max(family, key=lambda shape: (prod(filter(None, own_recipe(shape).sizes)), own_recipe(shape).sizes))
        longest = max(family, key=lambda shape: own_recipe(shape).sizes[::-1])  # blocks are the last size
        for shape in (widest, longest):
            shapes.append(replace(shape, tokens=most_tokens) if isinstance(shape, MixedShape) else shape)
    return list(dict.fromkeys(shapes))


@torch.inference_mode()
def upload_index_ranges(runner: Runner) -> None:
    """Each bucket keeps one on the device from its first step on. This lets them be counted before then."""
    index_range = runner.compiler.index_range
    for shape in (shape for family in every_shape(runner) for shape in family):
        index_range(shape.tokens, "tokens")
        index_range(shape.samples, "samples")
        for rows in shape.drafting[:1]:  # its block lists are those of some decode step
            index_range(rows, "tokens")
        if isinstance(shape, DecodeShape):
            for attention_type, size in enumerate(shape.block_lists):
                index_range(size, f"blocks {attention_type}")
        else:
            for call in (call for calls in (*shape.attention_calls, shape.state_calls) for call in calls):
                index_range(call.queries, "queries")
                index_range(call.blocks, "blocks")


def count_steps(runner: Runner, families: Families) -> int:
    return len(extra_launches(runner)) + sum(map(len, families))


def warm_up(runner: Runner, families: Families, show_progress: bool = True) -> None:
    """A card runs every shape. The CPU compiles nothing per shape, so it leaves a family once a size traces nothing."""
    device = runner.device
    progress = ProgressLog("Warming up", count_steps(runner, families), show_progress)
    for launch in extra_launches(runner):
        run_launch(runner, launch)
        progress.advance()
    for family in families:
        for index, shape in enumerate(family):
            traces_before = count_traces()
            run_shape(runner, shape)
            if not device.compiles_per_shape and index and count_traces() == traces_before:
                progress.advance(len(family) - index)
                break
            progress.advance()
    device.synchronize()
    summary = f"{progress.total} steps and {count_traces()} graphs in {progress.seconds:.1f} s"
    logger.info("Warm-up done on %s: %s.", device.type, summary)
