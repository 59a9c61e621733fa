"""How a card's steps are cut into calls. These tests prepare steps, and run none."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.planner import PLAIN, planner, recipes_of
from tests.support.toy import plan, request
from vllm_gaudi.cache.kernels.slices import DIAGONAL, SLICE
from vllm_gaudi.cache.kernels.tiles import FEWEST_QUERIES, TILE, TILE_AREA
from vllm_gaudi.runner.quick_warmup import QuickWarmup
from vllm_gaudi.runner.warmup import every_shape
from vllm_gaudi.step.buckets import Ladders, Limits, cdiv
from vllm_gaudi.step.shapes import MixedShape
from vllm_gaudi.step.types import Request, StepPlan

RULES = [(PLAIN,), (replace(PLAIN, window=256),), (replace(PLAIN, chunk=300), replace(PLAIN, soft_cap=5.0))]


def step_on_one_prefix(limits, starts, lengths, pages=None):
    """With `pages`, each request has those of its own."""
    prompt = np.zeros(limits.max_length, np.int64)
    request_ids = [str(number) for number in range(len(starts))]
    admitted = [Request(str(number), prompt[:end], 1) for number, end in enumerate(np.add(starts, lengths))]
    tables = pages or [np.ones(limits.blocks_per_request, int)] * len(starts)
    blocks = {request_id: [table] for request_id, table in zip(request_ids, tables, strict=True)}
    return StepPlan([str(row) for row in range(limits.max_rows)], admitted, blocks, request_ids, starts, lengths)


def random_step(rng, limits, pool=None):
    budget = limits.max_tokens
    starts = []
    lengths = []
    longest = rng.choice([1, 1, 3, 70, 600, limits.max_tokens])
    for _ in range(rng.choice([1, rng.randint(1, limits.max_rows), limits.max_rows])):
        if length := min(budget, limits.max_length, rng.choice([1, rng.randint(1, longest), longest])):
            room = limits.max_length - length
            starts.append(rng.choice([0, rng.randint(0, room), room, room]))
            lengths.append(length)
            budget -= length
    if pool is None:
        return step_on_one_prefix(limits, starts, lengths)
    free = itertools.cycle(rng.sample(range(1, pool), pool - 1))
    prefixes = [list(itertools.islice(free, rng.choice([0, 0, 5, 100]))) for _ in range(rng.choice([1, 20]))]
    counts = [cdiv(end, limits.block_size) for end in np.add(starts, lengths)]
    shared = [rng.choice(prefixes)[: count - 1] for count in counts]
    tables = [[*own, *itertools.islice(free, count - len(own))] for own, count in zip(shared, counts, strict=True)]
    return step_on_one_prefix(limits, starts, lengths, tables)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize(
    ("limits", "chosen"),
    [
        (Limits(8192, 256, 32768, 128, 6144, fewest_rows=8, fewest_tokens=64), None),
        (Limits(1024, 32, 2048, 128, 1024, fewest_rows=8, fewest_tokens=64), None),
        (Limits(2048, 64, 262144, 128, 100), None),
        (Limits(2048, 256, 32768, 128, 2048, heads=128), None),
        (Limits(20000, 8, 40000, 48, 1000), None),
        (Limits(128, 8, 500, 16, 40), None),
        (Limits(64, 1, 64, 128, 1000, fewest_rows=8, fewest_tokens=64), None),
        (Limits(387, 3, 129, 128, 1000), None),
        (Limits(2, 2, 3, 1, 0), None),
        (Limits(512, 20, 3000, 128, 200), Ladders(tokens=[100], rows=[1, 7], blocks=[1, 9, 10**6], context=[1, 5])),
    ],
)
@pytest.mark.parametrize("pages", [None, 3000])
def test_every_legal_step_fits_the_buffer_and_the_shapes_of_either_warm_up(limits, chosen, rules, pages):
    runner = planner(limits, rules, chosen, pages)
    quick = QuickWarmup(runner)
    every_recipe = recipes_of(every_shape(runner))
    runner.monitor = SimpleNamespace(recipes=recipes_of(quick.coarse))
    rng = random.Random(0)
    for number in range(100):
        if number == 70:
            quick.start()
        shape = runner.prepare(random_step(rng, limits, pages)).shape
        assert set(shape.recipes()) <= (every_recipe if number < 70 else runner.monitor.recipes)
        for calls in shape.attention_calls if isinstance(shape, MixedShape) else ():
            for tile in (call for call in calls if call.type is TILE):
                assert tile.queries * tile.blocks * limits.block_size <= TILE_AREA or tile.queries <= FEWEST_QUERIES


def test_the_buffer_is_hardly_larger_than_a_real_step():
    limits = Limits(8192, 1024, 131072, 16, 49152)
    runner = planner(limits)
    used = len(runner.prepare(step_on_one_prefix(limits, [131064] * 1024, [8] * 1024)).buffer)
    assert 0.85 < used / runner.cache.layout.capacity <= 1


def test_many_short_prompts_share_few_launches():
    request_ids = [str(number) for number in range(64)]
    admitted = [request(request_id, [1] * 10) for request_id in request_ids]
    step = plan(admitted, dict.fromkeys(request_ids, (1,)), **dict.fromkeys(request_ids, (0, 10)))
    assert len(planner(Limits(1024, 64, 2048, 128, 1024)).prepare(step).shape.attention_calls[0]) == cdiv(64, 16)


def test_a_long_run_lists_each_earlier_block_once_and_needs_no_tile():
    limits = Limits(8192, 4, 131072, 128, 1024)
    (calls,) = planner(limits).prepare(step_on_one_prefix(limits, [100_000], [8000])).shape.attention_calls
    assert {call.type for call in calls} == {DIAGONAL, SLICE}
    assert 100_000 <= sum(call.blocks for call in calls) * 128 < 100_000 + 1024
    assert max(call.blocks for call in calls) * 128 == 8192


def test_a_few_hundred_tokens_on_a_long_context_list_each_block_once():
    limits = Limits(2048, 4, 131072, 128, 1024)
    (calls,) = planner(limits).prepare(step_on_one_prefix(limits, [100_000], [300])).shape.attention_calls
    assert sum(call.blocks for call in calls) * 128 < 100_000 + 1024


def test_a_window_lists_only_its_own_blocks():
    limits = Limits(1024, 8, 32768, 128, 4096)
    prepare = planner(limits, (PLAIN, replace(PLAIN, window=256))).prepare
    assert prepare(step_on_one_prefix(limits, [32000] * 8, [1] * 8)).shape.block_lists == (2048, 8 * 3)
    _, windowed = prepare(step_on_one_prefix(limits, [32000] * 2, [1, 256])).shape.attention_calls
    assert [call.blocks for call in windowed] == [32, 4]  # the smallest group of decodes, and a tile


def test_a_shortened_context_drops_buckets_and_stays_covered():
    runner = planner(Limits(512, 16, 32768, 128, 512))
    runner.buckets.shorten(900)
    warmed = recipes_of(every_shape(runner))
    assert runner.buckets.context[-1] == 8
    rng = random.Random(1)
    for _ in range(100):
        assert set(runner.prepare(random_step(rng, runner.buckets.limits)).shape.recipes()) <= warmed


def test_a_layer_with_large_scores_takes_tiles_since_slices_would_round_them():
    limits = Limits(2048, 4, 16384, 128, 1024)
    prepare = planner(limits, (PLAIN, replace(PLAIN, large_scores=True))).prepare
    usual, large = prepare(step_on_one_prefix(limits, [8000], [2048])).shape.attention_calls
    assert {call.type for call in usual} == {DIAGONAL, SLICE}
    assert {call.type for call in large} == {TILE}
