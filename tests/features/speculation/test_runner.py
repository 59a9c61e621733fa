"""Random speculative schedules through all four stages, against the same requests without speculation."""

import functools
import random
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from tests.runner.test_runner import Functionalized
from tests.support.devices import load_bridge, needs_standin, open_device
from tests.support.ngrams import plain_ngram_drafts
from tests.support.toy import LIMITS, RULE, VOCABULARY, Toy, plan, request, toy_runner
from tests.support.toy_drafters import ByHead, ByModel, ByNgrams, ByOracle, ToyHead
from tests.support.toy_hybrid import STATE_KINDS, Hybrid
from vllm_gaudi.compile.compiler import count_traces
from vllm_gaudi.runner.quick_warmup import QuickWarmup
from vllm_gaudi.runner.warmup import every_shape, own_recipe, warm_up
from vllm_gaudi.step.buckets import cdiv

BLOCKS = 60
SPOILER = 13
THINKING = {"thinking_start": (3,), "thinking_ends": ((4, 5),)}
PLAIN_OPTIONS = [
    {},
    {"logprobs": 1},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "top_k": 5, "seed": 2, "logprobs": 0},
]
OPTIONS = [
    *PLAIN_OPTIONS,
    {"frequency_penalty": 0.4, "presence_penalty": 0.3, "allowed_token_ids": range(6), "logprobs": 0},
    {"repetition_penalty": 3.0, "temperature": 1.0, "seed": 3},
    {"allowed_token_ids": range(3), "bad_words": [[0, 0], [1, 2, 1], [2, 2, 2], [1, 1], [0, 1, 0]]},
    {"allowed_token_ids": range(3), "min_tokens": 7, "stop_token_ids": [0, 1]},
    {"allowed_token_ids": range(4), "thinking_budget": 2, "temperature": 3.0, "seed": 4},
]
RULES = [(RULE,), (replace(RULE, window=20), RULE), (replace(RULE, chunk=24),)]


@dataclass
class Job:
    name: str
    prompt: list
    options: dict
    wanted: int
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    blocks: list = field(default_factory=list)
    computed: int = 0
    in_flight: int = 0  # tokens, if every draft is accepted
    sampled: bool = False  # whether its last step was one that samples
    steps: list = field(default_factory=list)  # in flight: the most tokens that each can give


def jobs_of(seed, options):
    rng = random.Random(seed)
    jobs = {}
    for number in range(9):
        prompt = rng.choices(range(rng.choice([4, VOCABULARY])), k=rng.choice([1, 2, 15, 16, 30, 70, 185]))
        wanted = min(rng.randint(10, 24), LIMITS.max_length - len(prompt))
        jobs[f"job{number}"] = Job(f"job{number}", prompt, options[number % len(options)], wanted)
    return jobs


class Scheduler:
    """Like vLLM's, it takes the drafts in flight as accepted, and corrects its counts when their step is read."""

    def __init__(self, seed, drafts, options, lookahead, preemption):
        self.rng = random.Random(seed)
        self.drafts = drafts
        self.lookahead = lookahead
        self.preemption = preemption
        self.free = self.rng.sample(range(1, BLOCKS), BLOCKS - 1)
        self.jobs = jobs_of(seed, options)
        self.waiting = list(self.jobs.values())
        self.running = []
        self.verified = 0
        self.accepted = 0

    def plan(self):
        released = [job for job in self.running if len(job.output) >= job.wanted or self.rng.random() < self.preemption]
        for job in released:
            self.running.remove(job)
            self.free += job.blocks
            job.blocks = []
            job.computed = 0
            self.waiting.append(job)
        self.waiting = [job for job in self.waiting if len(job.output) < job.wanted]
        admitted = []
        while self.waiting and len(self.running) < LIMITS.max_rows and not self.waiting[0].in_flight:
            admitted.append(self.waiting.pop(0))
            self.running.append(admitted[-1])

        budget = LIMITS.max_tokens
        steps = {}
        blocks = {}
        for job in self.rng.sample(self.running, len(self.running)):
            left = len(job.prompt) + len(job.output) + job.in_flight - job.computed
            decodes = job not in admitted and left == 1 and job.sampled
            wanted = 1 + self.rng.choice([self.drafts] * 3 + [self.drafts // 2]) if decodes else left
            room = LIMITS.max_length - 1 - job.computed
            count = min(wanted, room, budget - LIMITS.max_rows, self.rng.choice([1, 7, *[1000] * 6]))
            if job not in admitted and (count < 1 or self.rng.random() < 0.1):
                continue
            count = max(count, 1)
            needed = cdiv(min(job.computed + count + self.lookahead, LIMITS.max_length), 16)
            blocks[job.name] = [self.free.pop() for _ in range(needed - len(job.blocks))]
            job.blocks += blocks[job.name]
            steps[job.name] = (job.computed, count)
            job.computed += count
            job.sampled = decodes or count == left
            job.in_flight += count if decodes else job.sampled
            job.steps.append(count if decodes else job.sampled)
            budget -= count
        requests = [request(job.name, job.prompt + job.output, len(job.prompt), **job.options) for job in admitted]
        return plan(requests, blocks, [job.name for job in released], **steps)

    def take(self, result):
        for place, (name, tokens) in enumerate(zip(result.request_ids, result.token_ids, strict=True)):
            job = self.jobs[name]
            most = job.steps.pop(0)
            assert bool(most) <= len(tokens) <= most
            job.output += tokens
            job.in_flight -= most
            job.computed -= (most - len(tokens)) * (job in self.running)
            if tokens:
                self.verified += result.verified_drafts[place] if result.verified_drafts else 0
                self.accepted += len(tokens) - 1
            if tokens and "logprobs" in job.options:
                job.logprobs += list(result.logprobs.values[place * result.decode_query_len :][: len(tokens), 0])


def serve(runner, seed, delayed=True, options=OPTIONS, preemption=0.03, after_step=None):
    limits = runner.buckets.limits
    scheduler = Scheduler(seed, limits.drafts, options, limits.drafts * limits.drafts_by_model, preemption)
    pending = []
    while scheduler.waiting or scheduler.running or pending:
        launched = [runner.sample_tokens()] if runner.execute_model(scheduler.plan()) else []
        for finish in pending if delayed else launched:
            scheduler.take(finish())
        pending = launched if delayed else []
        if after_step:
            after_step(scheduler)
    return scheduler


@functools.cache
def without_speculation(seed, rules, plain):
    runner = toy_runner(open_device("cpu"), model=Toy(rules=rules), blocks=BLOCKS, **THINKING)
    return serve(runner, seed, options=PLAIN_OPTIONS if plain else OPTIONS).jobs


def assert_same(scheduler, seed, rules=RULES[0], plain=False):
    assert_same_jobs(scheduler.jobs, without_speculation(seed, rules, plain))


def assert_same_jobs(jobs, expected_jobs):
    for name, expected in expected_jobs.items():
        job = jobs[name]
        assert job.output[: job.wanted] == expected.output[: job.wanted], job.options
        np.testing.assert_allclose(job.logprobs[: job.wanted], expected.logprobs[: job.wanted], atol=2e-3)


def speculating(device, drafting, rules=RULES[0], **options):
    return toy_runner(device, model=Toy(rules=rules), blocks=BLOCKS, drafting=drafting, **THINKING, **options)


@pytest.mark.parametrize("chance", [1.0, 0.0, 0.7], ids=["always right", "always wrong", "random"])
@pytest.mark.parametrize(("seed", "drafts", "delayed"), [(0, 3, True), (1, 1, True), (2, 7, True), (3, 4, False)])
def test_no_drafter_changes_a_token(device, seed, drafts, delayed, chance):
    rules = RULES[seed % 3]
    texts = {name: job.prompt + job.output for name, job in without_speculation(seed, rules, False).items()}
    scheduler = serve(speculating(device, ByOracle(drafts, texts, chance), rules), seed, delayed)
    assert_same(scheduler, seed, rules)
    assert scheduler.verified > 30
    share = scheduler.accepted / scheduler.verified
    assert share == chance if chance in (0, 1) else 0.1 < share < 0.9


def hybrid(device, kind, spoiled=0.0, **options):
    model = Hybrid([kind]).runner_parts(device)["model"]
    model.embed.weight[SPOILER] += spoiled
    return toy_runner(device, model=model, blocks=BLOCKS, **options)


@pytest.mark.parametrize("kind", STATE_KINDS)
@pytest.mark.parametrize(("seed", "drafts", "delayed"), [(0, 2, True), (1, 1, False), (2, 7, True)])
def test_a_state_keeps_only_the_accepted_drafts(device, kind, seed, drafts, delayed):
    expected = serve(hybrid(open_device("cpu"), kind), seed, options=PLAIN_OPTIONS).jobs
    texts = {name: job.prompt + job.output for name, job in expected.items()}
    scheduler = serve(hybrid(device, kind, drafting=ByOracle(drafts, texts, 0.7)), seed, delayed, PLAIN_OPTIONS)
    assert_same_jobs(scheduler.jobs, expected)
    assert 0.1 < scheduler.accepted / scheduler.verified < 0.9


@pytest.mark.parametrize("kind", STATE_KINDS)
def test_a_draft_that_overflows_spoils_no_state(device, kind):
    def output_beside(value):
        runner = hybrid(device, kind, value, drafting=ByOracle(3, {"a": [SPOILER] * 40}, 1.0))
        options = {"allowed_token_ids": range(SPOILER), "logprobs": 0}
        steps = [plan([request("a", [1, 2, 3], **options)], {"a": [1, 2]}, a=(0, 3))]
        steps += [plan(a=(start, 4)) for start in range(3, 8)]
        results = [runner.execute_model(step) and runner.sample_tokens()() for step in steps]
        return [result.logprobs.values[0, 0] for result in results]

    np.testing.assert_allclose(output_beside(float("nan")), output_beside(0.0), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_the_target_as_its_own_draft_model_is_always_accepted(device, seed):
    rules = RULES[seed]
    limits = replace(LIMITS, gather_blocks=BLOCKS)
    runner = speculating(device, ByModel(3, Toy(rules=rules)), rules, limits=limits)
    scheduler = serve(runner, seed, options=PLAIN_OPTIONS)
    assert_same(scheduler, seed, rules, plain=True)
    assert scheduler.accepted == scheduler.verified > 50


def assert_drafts(runner, seed, expected):
    """After every step, each request's drafts are those that `expected` gives for its tokens."""
    checked = []

    def check(scheduler):
        for name, drafts in runner.head.latest_drafts.by_request_id().items():
            job = scheduler.jobs[name]
            tokens = job.prompt + job.output
            if len(tokens) + runner.buckets.limits.drafts < LIMITS.max_length:
                assert drafts == expected(tokens)
                checked.append(drafts)

    serve(runner, seed, delayed=False, options=[{}], after_step=check)
    assert sum(map(bool, checked)) > 30


@pytest.mark.parametrize("seed", range(2))
def test_ngram_drafts_are_those_of_a_plain_search(device, seed):
    assert_drafts(speculating(device, ByNgrams(4)), seed, lambda tokens: plain_ngram_drafts(tokens, 4))


@pytest.mark.parametrize("drafts", [1, 3])
def test_a_heads_drafts_are_those_of_a_plain_loop(device, drafts):
    target = Toy()
    head = ToyHead()
    runner = speculating(device, ByHead(drafts, ToyHead()), limits=replace(LIMITS, gather_blocks=BLOCKS))
    assert_drafts(runner, 0, lambda tokens: head.plain_drafts(target.plain_states(tokens[:-1]), tokens, drafts))


DRAFTERS = {
    "ngram": lambda: ByNgrams(3),
    "model": lambda: ByModel(2, Toy(depth=1)),
    "head": lambda: ByHead(2, ToyHead()),
}


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_drafter_under_the_delay(device, name):
    """Here a drafter's block list is sometimes cut short."""
    assert_same(serve(speculating(device, DRAFTERS[name]()), seed=0), seed=0)


@pytest.mark.parametrize("name", ["model", "head"])
def test_a_draft_pass_is_warmed_up_beside_a_sampler_of_the_coarse_set(device, name):
    """It runs only some of the sampler's graphs, and a quick warm-up pads to any size that has run."""
    runner = speculating(device, DRAFTERS[name]())
    whole = {own_recipe(shape) for family in QuickWarmup(runner).coarse for shape in family}
    passes = [shape for family in every_shape(runner) for shape in family if shape.drafting]
    assert passes
    assert {own_recipe(replace(shape, drafting=())) for shape in passes} <= whole


@pytest.mark.slow
@needs_standin
@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", DRAFTERS)
def test_after_warm_up_nothing_compiles(card, name, quick):
    runner = speculating(card, DRAFTERS[name](), RULES[1], compiled=True)
    quick_warmup = QuickWarmup(runner)
    warm_up(runner, quick_warmup.coarse if quick else every_shape(runner), show_progress=False)
    if quick:
        quick_warmup.start()
    runner.monitor.start(strict=True)
    before = (count_traces(), load_bridge()._compile.snapshot()["recipes"])
    for seed in (1, 4):
        assert_same(serve(runner, seed), seed, RULES[1])
    assert (count_traces(), load_bridge()._compile.snapshot()["recipes"]) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS)
def test_the_graphs_survive_functionalization(name):
    assert_same(serve(speculating(Functionalized(), DRAFTERS[name](), compiled=True), seed=0), seed=0)
