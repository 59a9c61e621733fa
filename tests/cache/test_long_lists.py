"""Decodes that read the pool in place, or a shared prefix once, against the toy's plain reference."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.features.speculation import test_runner as speculation
from tests.runner.test_runner import TWO_KINDS, assert_right, hybrid_runner, serve
from tests.support.devices import load_bridge, needs_standin
from tests.support.long_lists import LONG, all_lists_are_long, count_recipes  # noqa: F401
from tests.support.toy import RULE, VOCABULARY, Toy, forward_logits, plan, request, toy_runner
from tests.support.toy_drafters import ByNgrams
from tests.support.toy_hybrid import GROUP_WINDOWS, Hybrid
from vllm_gaudi.cache.prefixes import find_prefixes
from vllm_gaudi.runner.quick_warmup import QuickWarmup
from vllm_gaudi.runner.warmup import largest_shapes, own_recipe, warm_up

pytestmark = [needs_standin, pytest.mark.usefixtures("all_lists_are_long")]
EIGHT_ROWS = {**LONG, "limits": replace(LONG["limits"], max_rows=8, max_tokens=200)}


@pytest.mark.parametrize("rules", [(RULE,), TWO_KINDS, (replace(RULE, soft_cap=2),)])
def test_random_schedules(card, rules):
    runner = toy_runner(card, model=Toy(rules=rules), **LONG)
    used = count_recipes(runner)
    for seed in range(2):
        assert_right(serve(runner, seed), rules)
    assert used["decodes in place"] > 10 and used["page trades"] > 5


def test_pages_of_windows_trade_places_too(card):
    runner = hybrid_runner(card, **LONG)
    used = count_recipes(runner)
    assert_right(serve(runner, 1, windows=GROUP_WINDOWS), model=Hybrid())
    assert used["decodes in place"] > 5 and used["page trades"] > 5


def test_under_speculation(card):
    runner = speculation.speculating(card, ByNgrams(3), **LONG)
    used = count_recipes(runner)
    speculation.assert_same(speculation.serve(runner, 0), 0)
    assert used["decodes in place"] > 10 and used["page trades"] > 5


class PrefixCache:
    """Like vLLM's, it gives requests the whole blocks that any earlier one has computed, wherever those are."""

    def __init__(self, runner, model, seed):
        self.runner = runner
        self.model = model
        self.rng = random.Random(seed)
        self.free = self.rng.sample(range(1, runner.cache.pages), runner.cache.pages - 1)
        self.cached = {}
        self.texts = {}

    def tokens(self, count):
        return self.rng.choices(range(VOCABULARY), k=count)

    def admit(self, name, text):
        """Computes all but its last two tokens."""
        keys = [tuple(text[:end]) for end in range(16, len(text) - 3, 16)]
        start = 16 * sum(key in self.cached for key in keys)
        blocks = [self.cached[key] if key in self.cached else self.free.pop() for key in keys]
        self.cached.update(zip(keys, blocks, strict=True))
        blocks += [self.free.pop() for _ in range(-(-len(text) // 16) - len(blocks))]
        self.texts[name] = text
        self.run(plan([request(name, text)], {name: blocks}, **{name: (start, len(text) - 2 - start)}))

    def release(self, *names):
        self.runner.prepare(plan(released=names))
        for name in names:
            del self.texts[name]

    def run(self, step):
        self.runner.execute_model(step)
        states = self.runner._unsampled.states
        self.runner.sample_tokens()()
        return states

    def decode_errors(self):
        names = self.rng.sample(list(self.texts), len(self.texts))
        states = self.run(plan(**{name: (len(self.texts[name]) - 2, 1) for name in names}))
        expected = torch.stack([self.model.plain_states(self.texts[name][:-1])[-1] for name in names])
        return (states.cpu()[: len(names)].float() - expected).abs()


def serve_a_tree_of_prefixes(runner, seed, rules=(RULE,), dtype=torch.float32):
    """All share a root, and some a branch. Then the others leave, and those that follow find a branch in the cache."""
    cache = PrefixCache(runner, Toy(rules=rules).to(dtype).float(), seed)
    root = cache.tokens(16 * cache.rng.randint(3, 5))
    branches = [root + cache.tokens(16 * length) for length in (0, 2, 3)]
    for number in range(7):
        cache.admit(str(number), branches[number % 3] + cache.tokens(cache.rng.randint(5, 25)))
    cache.admit("alone", cache.tokens(40))
    errors = [cache.decode_errors()]
    cache.release("1", "2", "4", "5")
    for name in ("a", "b"):
        cache.admit(name, cache.tokens(100))
        errors.append(cache.decode_errors())
    for name in ("c", "d"):
        cache.admit(name, branches[2] + cache.tokens(9))
    errors.append(cache.decode_errors())
    cache.release(*cache.texts)
    return torch.cat(errors)


@pytest.mark.parametrize("seed", range(4))
def test_shared_blocks_are_read_once_and_cached_ones_outlast_any_trade(card, seed):
    rules = [(RULE,), TWO_KINDS][seed % 2]
    runner = toy_runner(card, model=Toy(rules=rules), blocks=60, **EIGHT_ROWS)
    used = count_recipes(runner)
    assert serve_a_tree_of_prefixes(runner, seed, rules).max() < 1e-3
    assert used["shared prefix"] >= 4 and used["page trades"] >= 4


def test_in_bfloat16_they_are_as_precise_as_gathering(card, monkeypatch):
    def mean_error():
        runner = toy_runner(card, model=Toy().in_dtype(torch.bfloat16), blocks=60, **EIGHT_ROWS)
        return serve_a_tree_of_prefixes(runner, 0, dtype=torch.bfloat16).mean()

    quick = mean_error()
    monkeypatch.setattr(card, "kernels", replace(card.kernels, in_place_decode=False, shared_prefix=False))
    assert quick < 1.2 * mean_error()


def test_a_well_filled_pool_is_read_by_the_layers_own_graph(card):
    runner = toy_runner(card, blocks=20, **LONG)
    used = count_recipes(runner)
    cache = PrefixCache(runner, Toy(), 0)
    for name in "abc":
        cache.admit(name, cache.tokens(70))
    assert cache.decode_errors().max() < 1e-3
    assert used["decode step in place"] == 1


def test_without_reading_in_place_only_shared_prefixes_leave_the_layers_graph(card, monkeypatch):
    monkeypatch.setattr(card, "kernels", replace(card.kernels, in_place_decode=False))
    runner = toy_runner(card, blocks=60, **EIGHT_ROWS)
    cache = PrefixCache(runner, Toy(), 0)
    for name in "abc":
        cache.admit(name, cache.tokens(70))
    used = count_recipes(runner)
    assert cache.decode_errors().max() < 1e-3
    assert used["decode step"] == 1

    runner = toy_runner(card, blocks=60, **EIGHT_ROWS)
    used = count_recipes(runner)
    assert serve_a_tree_of_prefixes(runner, 0).max() < 1e-3
    assert used["shared prefix"]


def test_the_memory_of_a_shared_prefix_is_measured_before_there_is_a_pool(card):
    runner = toy_runner(card, blocks=2, **EIGHT_ROWS)
    assert any(own_recipe(shape).family.startswith("shared prefix") for shape in largest_shapes(runner))


def test_an_overflow_in_the_pool_changes_no_bit_of_another_request(card):
    def logits(value):
        model = Toy()
        model.embed.weight[13] = value
        runner = toy_runner(card, model=model, blocks=20, **EIGHT_ROWS)
        admitted = [request("good", [1, 2, 3] * 30), request("bad", [13] * 90)]
        blocks = {"good": range(1, 13, 2), "bad": range(2, 14, 2)}
        forward_logits(runner, model, plan(admitted, blocks, good=(0, 89), bad=(0, 89)))
        return forward_logits(runner, model, plan(good=(89, 1), bad=(89, 1)))[0]

    assert torch.equal(logits(torch.nan), logits(1.0))


def test_nothing_compiles_after_a_quick_warm_up_and_no_rule_of_the_bridge_is_broken(card):
    bridge = load_bridge()._compile
    bridge.clear_findings()
    runner = toy_runner(card, compiled=True, blocks=50, verify=False, **EIGHT_ROWS)
    quick = QuickWarmup(runner)
    warm_up(runner, quick.coarse, show_progress=False)
    quick.start()
    runner.monitor.start(strict=True)
    used = count_recipes(runner)
    before = bridge.snapshot()["recipes"]
    assert serve_a_tree_of_prefixes(runner, 0).max() < 1e-3
    assert_right(serve(runner, 0))
    assert all(used[family] for family in ("shared prefix", "decodes in place", "page trades"))
    assert bridge.snapshot()["recipes"] == before
    assert bridge.findings() == []


@pytest.mark.parametrize("seed", range(20))
def test_each_row_reads_exactly_its_own_first_blocks(seed):
    rng = np.random.default_rng(seed)
    tables = rng.integers(1, 3, (12, 6)).cumsum(1).astype(np.int32) * 300  # rows also agree after they have differed
    whole_blocks = rng.integers(0, 6, 12)
    found = find_prefixes(tables, whole_blocks)
    own = [list(table[:count]) for table, count in zip(tables, whole_blocks, strict=True)]
    for place, row in enumerate(found.order):
        others = own[:row] + own[row + 1 :]
        longest = max(size for size in range(len(own[row]) + 1) if own[row][:size] in (each[:size] for each in others))
        read = found.ids[(found.firsts <= place) & (place < found.stops)]
        assert found.lengths[row] == longest
        assert sorted(read) == own[row][:longest]
