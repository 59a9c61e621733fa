"""Keeps docs/recipes.md true. `python -m benchmarks.recipes` rewrites it."""

import pytest

from benchmarks.recipes import PAGE, RECIPES
from tests.cli.test_plan import planned
from tests.support.devices import needs_0_36

CASES = [
    pytest.param(recipe, id=recipe.config, marks=[pytest.mark.slow] * (recipe is not RECIPES[0])) for recipe in RECIPES
]


@needs_0_36
@pytest.mark.parametrize("recipe", CASES)
def test_the_page_has_the_command_and_what_a_plan_says_of_it(recipe, tmp_path):
    lines = PAGE.read_text().splitlines()
    assert recipe.command() in lines
    assert recipe.row(planned(*recipe.plan_arguments(tmp_path))) in lines
