"""Random schedules through all four stages, against the toy's plain reference."""

import itertools
import random
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from tests.support.devices import load_bridge, needs_standin
from tests.support.toy import CACHE_BLOCKS, LIMITS, RULE, VOCABULARY, Toy, plan, request, toy_runner
from tests.support.toy_hybrid import GROUP_WINDOWS, Hybrid
from vllm_gaudi.compile.compiler import count_traces
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.runner.monitor import Totals
from vllm_gaudi.runner.quick_warmup import QuickWarmup
from vllm_gaudi.runner.warmup import every_shape, warm_up
from vllm_gaudi.step.buckets import cdiv

TWO_KINDS = (replace(RULE, window=20), RULE)
OPTIONS = [
    {},
    {"frequency_penalty": 0.7},
    {"logprobs": 1, "prompt_logprobs": 1},
    {"temperature": 1.0, "top_k": 3, "logprobs": 0},
]


@dataclass
class Job:
    name: str
    prompt: list
    options: dict
    wanted: int
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: np.ndarray | None = None
    blocks: list = field(default_factory=list)  # for each cache group; 0 where a window has freed one
    computed: int = 0
    in_flight: int = 0


class Scheduler:
    """Like vLLM's, it plans a step before it knows the last one's tokens. Its choices are random."""

    def __init__(self, seed, windows):
        self.rng = rng = random.Random(seed)
        self.windows = windows
        self.free = rng.sample(range(1, CACHE_BLOCKS * len(windows)), CACHE_BLOCKS * len(windows) - 1)
        self.jobs = {}
        for name in (f"job{number}" for number in range(10)):
            prompt = rng.choices(range(VOCABULARY), k=rng.choice([1, 2, 16, 17, 70, 125]))
            self.jobs[name] = Job(name, prompt, rng.choice(OPTIONS), rng.randint(1, 12))
        self.waiting, self.running = list(self.jobs.values()), []

    def plan(self):
        rng, released, admitted, blocks, steps = self.rng, [], [], {}, {}
        for job in list(self.running):
            fate = rng.random()
            if len(job.output) >= job.wanted or fate < 0.06:
                self.running.remove(job)
                released.append(job.name)
                self.free += filter(None, itertools.chain(*job.blocks))
                job.blocks, job.computed = [], 0
                if len(job.output) < job.wanted and fate > 0.01:  # preempted, not aborted
                    self.waiting.append(job)
        while (
            self.waiting
            and len(self.running) < LIMITS.max_rows
            and not self.waiting[0].in_flight
            and rng.random() < 0.7
        ):
            job = self.waiting.pop(0)
            job.blocks = [[] for _ in self.windows]
            self.running.append(job)
            admitted.append(job)
        budget = LIMITS.max_tokens
        for job in [*admitted, *rng.sample(self.running, len(self.running))]:
            left = len(job.prompt) + len(job.output) + job.in_flight - job.computed
            count = min(left, budget - LIMITS.max_rows * (left > 1), rng.choice([1, 7, 1000, 1000]))
            if job.name in steps or (job not in admitted and (count < 1 or rng.random() < 0.1)):
                continue
            count = max(count, 1)
            blocks[job.name] = self.allocate(job, count)
            steps[job.name] = (job.computed, count)
            job.computed, job.in_flight, budget = job.computed + count, job.in_flight + (count == left), budget - count
        requests = [request(job.name, job.prompt + job.output, len(job.prompt), **job.options) for job in admitted]
        return replace(plan(requests, None, released, **steps), new_blocks=blocks)

    def allocate(self, job, count):
        """Blocks that have left a window are the next to be given out, and the runner is not told."""
        for table, window in zip(job.blocks, self.windows, strict=True):
            passed = max(0, job.computed - window + 1) // 16 if window else 0
            self.free += filter(None, table[:passed])
            table[:passed] = [0] * passed
        new = [[self.free.pop() for _ in range(cdiv(job.computed + count, 16) - len(table))] for table in job.blocks]
        for table, added in zip(job.blocks, new, strict=True):
            table += added
        return new

    def take(self, result):
        for row, (name, tokens) in enumerate(zip(result.request_ids, result.token_ids, strict=True)):
            job = self.jobs[name]
            job.output += tokens
            job.in_flight -= len(tokens)
            if tokens and "logprobs" in job.options:
                job.logprobs.append(result.logprobs.values[row, 0])
        for name, scored in result.prompt_logprobs.items():
            assert self.jobs[name].prompt_logprobs is None
            self.jobs[name].prompt_logprobs = scored.values[:, 0]


def serve(runner, seed, delayed=True, windows=(None,)):
    scheduler, pending = Scheduler(seed, windows), []
    while scheduler.waiting or scheduler.running or pending:
        launched = [runner.sample_tokens()] if runner.execute_model(scheduler.plan()) else []
        for finish in pending if delayed else launched:
            scheduler.take(finish())
        pending = launched if delayed else []
    return [job for job in scheduler.jobs.values() if job.output]


def assert_right(jobs, rules=(RULE,), model=None):
    assert len(jobs) >= 5
    for job in jobs:
        tokens, start = job.prompt + job.output, len(job.prompt) - 1
        logits = (model or Toy(rules=rules)).plain_logits(tokens[:-1])
        for place, token in enumerate(job.output):
            counts = torch.tensor(job.output[:place], dtype=torch.int64).bincount(minlength=VOCABULARY)
            scores = logits[start + place] - job.options.get("frequency_penalty", 0) * counts
            assert scores[token] >= scores.topk(job.options.get("top_k", 1)).values[-1] - 1e-3
        actual = logits.log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        if "logprobs" in job.options:
            np.testing.assert_allclose(job.logprobs, actual[start:], atol=2e-3)
        if "prompt_logprobs" in job.options:
            np.testing.assert_allclose(job.prompt_logprobs, actual[:start], atol=2e-3)


@pytest.mark.parametrize("delayed", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_random_schedules(device, seed, delayed):
    rules = [(RULE,), (replace(RULE, window=33),), (replace(RULE, chunk=24), RULE), (RULE,)][seed]
    assert_right(serve(toy_runner(device, model=Toy(rules=rules)), seed, delayed), rules)


def hybrid_runner(device, **options):
    return toy_runner(device, blocks=CACHE_BLOCKS * len(GROUP_WINDOWS), **Hybrid().runner_parts(device), **options)


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules_with_state_and_windows_that_free_their_blocks(device, seed):
    jobs = serve(hybrid_runner(device), seed, delayed=seed > 0, windows=GROUP_WINDOWS)
    assert_right(jobs, model=Hybrid())


@pytest.mark.slow
@needs_standin
def test_state_and_cache_groups_compile_nothing_after_a_quick_warm_up(card):
    runner = hybrid_runner(card, compiled=True)
    quick = QuickWarmup(runner)
    warm_up(runner, quick.coarse, show_progress=False)
    quick.start()
    runner.monitor.start(strict=True)
    before = load_bridge()._compile.snapshot()["recipes"]
    for seed in range(3):
        assert_right(serve(runner, seed, windows=GROUP_WINDOWS), model=Hybrid())
    assert load_bridge()._compile.snapshot()["recipes"] == before


def test_after_warm_up_random_schedules_compile_nothing(device):
    runner = toy_runner(device, compiled=True, model=Toy(rules=TWO_KINDS))
    warm_up(runner, every_shape(runner), show_progress=False)
    runner.monitor.start(strict=True)
    before = count_traces()
    for seed in range(10, 16):
        assert_right(serve(runner, seed), TWO_KINDS)
    assert count_traces() == before
    assert runner.monitor.totals.real_tokens > 1000


@needs_standin
def test_a_quick_warm_up_serves_rightly_throughout_and_ends_like_a_full_one(card):
    def compiled():
        return load_bridge()._compile.snapshot()["recipes"]

    runner = toy_runner(card, compiled=True, verify=False)  # so that real replays drive a whole runner too
    quick = QuickWarmup(runner)
    warm_up(runner, quick.coarse, show_progress=False)
    quick.start()
    runner.monitor.start(strict=True)
    padding = []
    while len(padding) < 2 or runner.prepare.enlarge:
        for _ in range(10 if padding else 0):
            known = len(runner.monitor.recipes)
            quick.compile_next()
            assert len(runner.monitor.recipes) - known <= 1
        assert runner.monitor.take_totals() == Totals()
        before = compiled()
        assert_right(serve(runner, seed=3))
        assert compiled() == before
        padding.append(runner.monitor.take_totals().padded_tokens)

    full = toy_runner(card)
    serve(full, seed=3)
    assert padding[0] > padding[-1] == full.monitor.totals.padded_tokens
    before = compiled()
    warm_up(runner, every_shape(runner), show_progress=False)
    assert (quick.progress, compiled()) == (1, before)


class Functionalized(Cpu):
    """Takes the card's paths through AOTAutograd, as the bridge's compiler does and the stand-in's does not."""

    compiles_per_shape = True

    def compile(self, module, example_inputs):
        return torch._dynamo.lookup_backend("aot_eager")(module, example_inputs)


def test_the_graphs_survive_functionalization():
    assert_right(serve(toy_runner(Functionalized(), compiled=True), seed=20))


@pytest.mark.slow
def test_the_graphs_of_state_and_cache_groups_survive_functionalization():
    assert_right(serve(hybrid_runner(Functionalized(), compiled=True), 20, windows=GROUP_WINDOWS), model=Hybrid())


@needs_standin
def test_a_shape_that_was_not_warmed_is_counted_and_logged_once(card, caplog):
    runner = toy_runner(card)
    runner.monitor.start()
    for _ in range(2):
        runner.execute_model(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
        runner.sample_tokens()()
    assert runner.monitor.late_compiles == 3
    assert caplog.text.count("Compiled after warm-up") == 1
    assert "mixed step [32]" in caplog.text

    runner.monitor.start(strict=True)
    runner.execute_model(plan(a=(2, 1)))
    with pytest.raises(RuntimeError, match="VLLM_FULL_WARMUP"):
        runner.sample_tokens()


@needs_standin
def test_the_stand_in_shows_memory_and_copies_that_are_read_too_early(card):
    hpu = load_bridge().hpu
    before = hpu.memory_allocated()
    fresh = torch.empty(1000, device="hpu")
    assert hpu.memory_allocated() - before == 4000
    assert fresh.cpu().isnan().all()
    copy = card.download(fresh.fill_(1))
    assert copy.tensor.isnan().all()
    assert (copy.wait() == 1).all()
