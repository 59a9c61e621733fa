"""Runs a step of a load on an idle runner. Its requests' histories are taken as computed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
from vllm.config import ModelConfig, VllmConfig

from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cli.load import Load, Schedule, Step
from vllm_gaudi.errors import StartupError
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.step.buckets import cdiv
from vllm_gaudi.step.options import Options
from vllm_gaudi.step.types import Request, StepPlan


def require_steps_of_a_load(model: ModelConfig, speculates: bool, load: Load) -> None:
    if model.runner_type == "pooling":
        raise StartupError("A load is of generated tokens, and this model pools.")
    if model.is_encoder_decoder:
        raise StartupError("A load is of text, and this model transcribes speech.")
    if speculates:
        raise StartupError("Speed under speculation depends on the drafts that are kept. Leave its config out.")
    if load.input + load.output > model.max_model_len:
        raise StartupError(f"--input and --output together exceed the {model.max_model_len:,} tokens of a request.")


def schedule_of(config: VllmConfig, load: Load, requests: int) -> Schedule:
    """So many `requests` can run at once."""
    require_steps_of_a_load(config.model_config, bool(config.speculative_config), load)
    if config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe:
        raise StartupError("Where replicas share experts, the speed of each depends on the load of all.")
    scheduler = config.scheduler_config
    most_tokens = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    if 0 < scheduler.long_prefill_token_threshold < min(load.input, most_tokens):
        raise StartupError("The steps of a load do not follow --long-prefill-token-threshold. Leave it out.")
    return Schedule.of(load, requests, most_tokens, config.parallel_config.pipeline_parallel_size)


def most_requests(runner: Runner, load: Load) -> int:
    """Gives the most of a load's requests that can run at once."""
    limits = runner.buckets.limits
    pages = sum(_held_pages(group, load.mean_length, limits.block_size) for group in runner.cache.groups)
    return min(limits.max_rows, (runner.cache.pages - 1) // pages)


def _held_pages(group: CacheGroup, tokens: int, block_size: int) -> int:
    """A group of windows frees the pages before them."""
    page_tokens = block_size * group.blocks_per_page
    widest = max(layer.spec.rule.window or tokens for layer in group.layers)
    return min(cdiv(tokens, page_tokens), cdiv(widest, page_tokens) + 1)


@contextlib.contextmanager
def admitted(runner: Runner, step: Step) -> Iterator[StepPlan]:
    """Gives a plan that can be run any number of times."""
    starts = [step.history - 1] * step.decodes + [step.done] * step.prompts
    lengths = [1] * step.decodes + [step.chunk] * step.prompts
    ends = {f"made up {number}": int(end) for number, end in enumerate(np.add(starts, lengths))}
    text = np.random.default_rng(0).integers(runner.head.vocabulary, size=max(ends.values()) + len(ends))
    options = Options(temperature=1.0, top_p=step.top_p) if step.top_p < 1 else Options()
    requests = [Request(name, text[number:][:end], end, options) for number, (name, end) in enumerate(ends.items())]
    plan = StepPlan(request_ids=list(ends), num_computed_tokens=starts, num_scheduled_tokens=lengths)
    runner.prepare(StepPlan(admitted=requests, new_blocks=_pages(runner, ends, step.shared)))
    try:
        yield replace(plan, stays_on_rank=True)
    finally:
        runner.prepare(StepPlan(released=list(ends)))


def _pages(runner: Runner, ends: dict[str, int], shared: int) -> dict[str, list[list[int]]]:
    """Gives each request's pages in each cache group. Those that a window has freed are page 0."""
    block_size = runner.buckets.limits.block_size
    free = cycle(range(1, runner.cache.pages))
    pages: dict[str, list[list[int]]] = {name: [] for name in ends}
    for group in runner.cache.groups:
        page_tokens = block_size * group.blocks_per_page
        common = list(islice(free, shared // page_tokens))
        for name, end in ends.items():
            own_count = cdiv(end, page_tokens) - len(common)
            held = list(islice(free, min(own_count, _held_pages(group, end, block_size))))
            pages[name].append([*common, *[0] * (own_count - len(held)), *held])
    return pages
