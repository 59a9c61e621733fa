"""Makes the toy's short lists of blocks count as long, and says which paths its steps take."""

import collections
from dataclasses import replace

import pytest

from tests.support.toy import LIMITS
from vllm_gaudi.cache import long_lists
from vllm_gaudi.cache.kernels import decode, shared
from vllm_gaudi.step.buckets import Ladders

TOY_BLOCK_BYTES = 2048
LONG = {"limits": replace(LIMITS, gather_blocks=52), "ladders": Ladders(blocks=[2, 4, 8, 16])}  # for `toy_runner`


@pytest.fixture
def all_lists_are_long(monkeypatch):
    monkeypatch.setattr(long_lists, "FEWEST_TOKENS", 32)
    monkeypatch.setattr(long_lists, "LAUNCH_BYTES", 4 * TOY_BLOCK_BYTES)
    monkeypatch.setattr(decode, "FEWEST_KEYS", 32)
    monkeypatch.setattr(shared, "FEWEST_KEYS", 32)
    monkeypatch.setattr(shared, "MOST_KEYS", 64)


def count_recipes(runner):
    """Gives a counter of each family that the steps from now on use."""
    families = collections.Counter()
    ran = runner.monitor.ran

    def count(shape, num_tokens, launches=()):
        recipes = (*shape.recipes(), *(launch.recipe for launch in launches))
        families.update(recipe.family.partition(" of attention")[0] for recipe in recipes)
        ran(shape, num_tokens, launches)

    runner.monitor.ran = count
    return families
