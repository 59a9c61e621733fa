"""Pages that go to the host and back, against plain indexing of a copy of the pool."""

import random
import threading

import numpy as np
import pytest
import torch

from tests.support.devices import needs_standin
from tests.support.long_lists import LONG, all_lists_are_long, count_recipes  # noqa: F401
from tests.support.toy import VOCABULARY, Toy, forward_logits, plan, request, toy_runner
from tests.support.toy_hybrid import Hybrid
from vllm_gaudi.features.transfer import mover as moving
from vllm_gaudi.features.transfer.host_tier import STORES_UNDER_WAY, HostTier, Job
from vllm_gaudi.features.transfer.mover import BlockMover

HOST_PAGES = 60


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(moving, "_PIECE_PAGES", (2, 4))


def tier_of(runner):
    return HostTier(BlockMover(runner.cache, runner.compiler), HOST_PAGES)


def pages_of(cache):
    return [tensor.cpu().clone().view(cache.pages, -1) for tensor in cache.pool]


def scramble(cache):
    for tensor in cache.pool:
        tensor.copy_(torch.randn(tensor.shape))


def finish(tier, jobs):
    finished = []
    for _ in range(100):
        tier.advance(is_idle=True)
        finished += tier.take_finished()
    assert finished == jobs


@pytest.mark.parametrize("seed", range(3))
@torch.inference_mode()
def test_random_jobs_bring_back_their_pages_and_touch_no_other(device, seed):
    rng = random.Random(seed)
    runner = toy_runner(device, **Hybrid().runner_parts(device)) if seed else toy_runner(device, compiled=True)
    cache = runner.cache
    tier = tier_of(runner)
    sources, targets = (rng.sample(range(1, cache.pages), 30) for _ in range(2))
    on_host = rng.sample(range(HOST_PAGES), 30)
    edges = [0, *sorted(rng.sample(range(1, 30), 6)), 30]
    shares = list(map(slice, edges, edges[1:]))

    scramble(cache)
    stored = pages_of(cache)
    stores = [Job(number, sources[share], on_host[share]) for number, share in enumerate(shares)]
    for job in stores:
        tier.store(job)
    tier.flush({job.id for job in stores})
    scramble(cache)
    finish(tier, stores)

    expected = pages_of(cache)
    loads = [Job(number, targets[share], on_host[share]) for number, share in enumerate(shares)]
    for job in loads:
        tier.load(job)
    finish(tier, loads)
    for found, wanted, source in zip(pages_of(cache), expected, stored, strict=True):
        wanted[targets] = source[sources]
        assert torch.equal(found[1:], wanted[1:])
        assert found[0].isfinite().all()


@torch.inference_mode()
def test_beside_steps_it_waits_for_no_copy_and_has_few_under_way(device):
    runner = toy_runner(device)
    mover = BlockMover(runner.cache, runner.compiler)
    may_arrive = threading.Event()
    taken = []
    take = mover.take

    def take_slowly(pages):
        taken.append(pages)
        wait = take(pages)
        return lambda: may_arrive.wait(20) and wait()

    mover.take = take_slowly
    tier = HostTier(mover, HOST_PAGES)
    jobs = [Job(0, range(1, 31), range(30)), Job(1, [35], [40])]
    tier.store(jobs[0])
    tier.load(jobs[1])
    for _ in range(10):
        tier.advance(is_idle=False)
    assert (len(taken), tier.take_finished()) == (STORES_UNDER_WAY, [])
    may_arrive.set()
    tier.finish_all()
    assert sorted(job.id for job in tier.take_finished()) == [0, 1]


@needs_standin
@pytest.mark.usefixtures("all_lists_are_long")
@torch.inference_mode()
def test_a_prefix_follows_its_pages_when_they_have_traded_places(card):
    runner = toy_runner(card, model=(model := Toy()), blocks=52, **LONG)
    tier = tier_of(runner)
    tokens = random.Random(0).choices(range(VOCABULARY), k=180)
    high = list(range(40, 52))
    forward_logits(runner, model, plan([request("a", tokens)], {"a": high}, a=(0, 90)))
    forward_logits(runner, model, plan(a=(90, 90)))
    places = runner.cache.block_tables[0].page_places
    assert (places != np.arange(52)).any()

    tier.store(Job(0, high[:11], range(11)))
    tier.finish_all()
    scramble(runner.cache)
    low = list(range(1, 13))
    tier.load(Job(1, low[:11], range(11)))
    tier.finish_all()
    logits = forward_logits(runner, model, plan([request("b", tokens)], {"b": low}, ["a"], b=(176, 4)))
    torch.testing.assert_close(logits, Toy().plain_logits(tokens)[176:], atol=1e-3, rtol=1e-3)
