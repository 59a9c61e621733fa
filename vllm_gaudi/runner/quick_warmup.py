"""Warms up a coarse set of shapes that covers every legal step, and later the finer ones, one at a time."""

from collections import deque
from collections.abc import Sequence
from math import prod

from vllm_gaudi.log import logger
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import run_shape
from vllm_gaudi.runner.warmup import every_shape, own_recipe
from vllm_gaudi.step.shapes import Recipe, Shape

# The coarse set enlarges a size by less than these factors.
_WORK_PADDING = 2  # tokens, rows and queries: each goes through every weight or past every key
_BLOCK_PADDING = 8
_SAMPLER_PADDING = 16  # its graphs are many to compile and quick to run
_REPORTS = 10  # log lines on the way


class QuickWarmup:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        families = every_shape(runner)
        self.coarse = [_coarse_set(family) for family in families]
        chosen = {shape for family in self.coarse for shape in family}
        self._finer = deque(shape for family in families for shape in family if shape not in chosen)
        self._finer_count = len(self._finer)

    @property
    def progress(self) -> float:
        """Gives the share of the finer shapes that is compiled."""
        return 1 - len(self._finer) / self._finer_count if self._finer else 1.0

    def start(self) -> None:
        """The coarse set is compiled. From here on, steps are padded to what is."""
        if self._finer:
            self._runner.prepare.enlarge = self._enlarge
            logger.info("Quick warm-up: %d finer shapes are left for when no request is present.", len(self._finer))

    def compile_next(self) -> None:
        if not self._finer:
            return
        assert not self._runner.rows.requests, "a request is present"
        reports_before = int(self.progress * _REPORTS)
        with self._runner.monitor.planned_compiles():
            run_shape(self._runner, self._finer.popleft())
            self._runner.device.synchronize()
        if int(self.progress * _REPORTS) > reports_before:
            done = self._finer_count - len(self._finer)
            logger.info("Quick warm-up: %d of %d finer shapes are compiled.", done, self._finer_count)
        if not self._finer:
            self._runner.prepare.enlarge = None

    def _enlarge(self, shape: Shape) -> Shape:
        return shape.resized([self._smallest_compiled(recipe) for recipe in shape.recipes()])

    def _smallest_compiled(self, needed: Recipe) -> Recipe:
        compiled = self._runner.monitor.recipes
        if needed in compiled:
            return needed
        holding = (recipe for recipe in compiled if _holds(recipe, needed))
        return min(holding, key=lambda recipe: (prod(filter(None, recipe.sizes)), recipe.sizes))  # ranks must agree


def _coarse_set(family: Sequence[Shape]) -> list[Shape]:
    """Takes, from the largest down, each shape for which no chosen one can stand in."""
    chosen: list[Shape] = []
    for shape in sorted(family, key=lambda shape: own_recipe(shape).sizes, reverse=True):
        if not any(_can_stand_in(own_recipe(other), own_recipe(shape)) for other in chosen):
            chosen.append(shape)
    return chosen[::-1]


def _can_stand_in(larger: Recipe, needed: Recipe) -> bool:
    first_factor = _SAMPLER_PADDING if needed.family == "sampler" else _WORK_PADDING
    factors = (first_factor, *[_BLOCK_PADDING] * (len(needed.sizes) - 1))
    return all(
        size == needed_size or needed_size < size < factor * needed_size
        for size, needed_size, factor in zip(larger.sizes, needed.sizes, factors, strict=True)
    )


def _holds(larger: Recipe, smaller: Recipe) -> bool:
    return larger.family == smaller.family and all(map(int.__ge__, larger.sizes, smaller.sizes))
