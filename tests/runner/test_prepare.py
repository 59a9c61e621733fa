import random

import numpy as np
import pytest

from tests.support.toy import LIMITS, plan, request
from vllm_gaudi.runner.prepare import Prepare
from vllm_gaudi.runner.warmup import every_step
from vllm_gaudi.step.buckets import TILE_AREA, Buckets, Ladders, Limits, cdiv
from vllm_gaudi.step.types import Request, StepPlan


@pytest.fixture
def prepare(cpu):
    return Prepare(Buckets(LIMITS), cpu)


def tokens_of(batch):
    return batch.board[LIMITS.max_rows :][: batch.shape.tokens].tolist()


def test_a_prompt_is_padded_into_block_zero(prepare):
    batch = prepare(plan([request("a", [7, 8, 9])], {"a": [5]}, a=(0, 3)))
    assert tokens_of(batch) == [[7, 0, 80], [8, 1, 81], [9, 2, 82]] + [[0, 0, 0]] * 29
    assert batch.board[:2].tolist() == [[2, 0, 2], [0, LIMITS.max_rows, 0]]
    assert (batch.real_tokens, batch.shape.tiles) == (3, ((64, 13),))


def test_decodes_come_first_and_name_their_row_instead_of_a_token(prepare):
    prepare(plan([request("a", [1]), request("b", range(16))], {"a": [1], "b": [2]}, a=(0, 1), b=(0, 16)))
    batch = prepare(plan([request("c", [3, 4])], {"c": [6], "b": [9]}, c=(0, 2), b=(16, 1)))
    assert tokens_of(batch)[:3] == [[~1, 16, 144], [3, 0, 96], [4, 1, 97]]
    assert [each.id for each in batch.sampling] == ["b", "c"]


def test_a_chunk_that_does_not_end_its_prompt_samples_nothing(prepare):
    batch = prepare(plan([request("a", range(20))], {"a": [1, 2]}, a=(0, 19)))
    assert (batch.sampling, batch.waiting, batch.shape.samples) == ([], ["a"], 0)
    last = prepare(plan(a=(19, 1)))
    assert tokens_of(last)[0] == [19, 19, 35]
    assert last.shape.blocks and len(last.sampling) == 1


def test_a_resumed_request_recomputes_its_output_in_new_blocks(prepare):
    prepare(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
    assert prepare(plan(released=["a", "never-ran"])) is None
    batch = prepare(plan([request("a", [1, 2, 3, 4], prompt_length=2)], {"a": [3]}, a=(0, 3)))
    assert tokens_of(batch)[2] == [3, 2, 50]
    assert not batch.sampling


def test_an_id_can_finish_and_start_again_in_one_step(prepare):
    for token in range(3 * LIMITS.max_rows):
        batch = prepare(plan([request("a", [token])], {"a": [1]}, released=["a"], a=(0, 1)))
        assert tokens_of(batch)[0][0] == token


def random_step(rng, limits):
    budget, ids, starts, counts = limits.max_tokens, [], [], []
    longest = rng.choice([1, 1, 3, 70, limits.max_tokens])
    for name in range(rng.choice([1, rng.randint(1, limits.max_rows), limits.max_rows])):
        if count := min(budget, limits.max_length, rng.choice([1, rng.randint(1, longest), longest])):
            room = limits.max_length - count
            ids.append(str(name))
            starts.append(rng.choice([0, rng.randint(0, room), room, room]))
            counts.append(count)
            budget -= count
    prompt = np.zeros(limits.max_length, np.int64)
    admitted = [
        Request(name, prompt[: start + count], 1) for name, start, count in zip(ids, starts, counts, strict=True)
    ]
    blocks = dict.fromkeys(ids, [1] * limits.blocks_per_request)  # one long shared prefix
    return StepPlan([str(row) for row in range(limits.max_rows)], admitted, blocks, ids, starts, counts)


@pytest.mark.parametrize(
    ("limits", "chosen"),
    [
        (Limits(8192, 256, 32768, 128, 6144), None),
        (Limits(1024, 32, 2048, 128, 1024), None),
        (Limits(2048, 64, 262144, 128, 100), None),
        (Limits(128, 8, 500, 16, 40), None),
        (Limits(64, 1, 64, 128, 1000), None),
        (Limits(387, 3, 129, 128, 1000), None),
        (Limits(2, 2, 3, 1, 0), None),
        (Limits(512, 20, 3000, 128, 200), Ladders(tokens=[100], rows=[1, 7], blocks=[1, 9, 10**6], context=[1, 5])),
    ],
)
def test_every_legal_step_has_only_warmed_shapes(cpu, limits, chosen):
    buckets, rng = Buckets(limits, chosen), random.Random(0)
    warmed = set().union(*(shape.parts() for steps in every_step(buckets) for shape in steps))
    prepare = Prepare(buckets, cpu)
    for _ in range(120):
        shape = prepare(random_step(rng, limits)).shape
        assert shape.parts() <= warmed
        for queries, blocks in shape.tiles:
            assert queries * blocks * limits.block_size <= TILE_AREA or queries == buckets.queries[0]


def test_many_short_prompts_share_few_launches(cpu):
    names = [str(number) for number in range(64)]
    step = plan(
        [request(name, [1] * 10) for name in names], dict.fromkeys(names, (1,)), **dict.fromkeys(names, (0, 10))
    )
    assert len(Prepare(Buckets(Limits(1024, 64, 2048, 128, 1024)), cpu)(step).shape.tiles) == cdiv(64, 16)


def test_a_shortened_context_drops_buckets_and_stays_covered(cpu):
    buckets, rng = Buckets(Limits(512, 16, 32768, 128, 512)), random.Random(1)
    prepare = Prepare(buckets, cpu)
    buckets.shorten(900)
    warmed = set().union(*(shape.parts() for steps in every_step(buckets) for shape in steps))
    assert buckets.context[-1] == 8
    assert all(prepare(random_step(rng, buckets.limits)).shape.parts() <= warmed for _ in range(100))
