"""Guesses how long a card compiles for a first warm-up. Few such times are published, so this is the roughest part."""

from collections.abc import Hashable, Sequence

from vllm_gaudi.cli.plan.speed.recorder import Launch, Recorder
from vllm_gaudi.runner.quick_warmup import QuickWarmup
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import run_launch, run_shape
from vllm_gaudi.runner.warmup import every_shape, extra_launches, own_recipe
from vllm_gaudi.step.shapes import Shape

_RECIPE_SECONDS = 0.2
_OP_SECONDS = 0.02
_EXPERT_SECONDS = 0.09  # for each one in a call of the fused kernel


class _Recipes:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._compiled: set[Hashable] = set()

    def of_shape(self, shape: Shape) -> float:
        with Recorder().recording() as launches:
            run_shape(self._runner, shape)
        return self._of_new(launches)

    def of_extra_launches(self) -> float:
        with Recorder().recording() as launches:
            for launch in extra_launches(self._runner):
                run_launch(self._runner, launch)
        return self._of_new(launches)

    def _of_new(self, launches: Sequence[Launch]) -> float:
        by_key = {_key(launch): launch for launch in launches}
        new = [launch for key, launch in by_key.items() if key not in self._compiled]
        self._compiled.update(by_key)
        ops = [op for launch in new for op in launch.ops]
        experts = sum(op.held_experts for op in ops)
        return len(new) * _RECIPE_SECONDS + len(ops) * _OP_SECONDS + experts * _EXPERT_SECONDS


def _key(launch: Launch) -> Hashable:
    """Vector ops are left out, so that the first layer counts as the others do, as it does behind the wrapper."""
    return launch.name, launch.ops[-1].shapes[-1], *(op.shapes for op in launch.ops if not op.fuses)


def warmup_seconds(runner: Runner, quick: bool) -> float:
    """Runs two shapes of each family, at most: one with a new first size, and one that differs only in the others."""
    recipes = _Recipes(runner)
    families = QuickWarmup(runner).coarse if quick else every_shape(runner)
    seconds = recipes.of_extra_launches()
    recipes.of_shape(families[0][0])  # the graphs around each kernel's call
    for family in filter(None, families):
        first_sizes = [own_recipe(shape).sizes[0] for shape in family]
        *alike, last = (shape for shape, size in zip(family, first_sizes, strict=True) if size == first_sizes[-1])
        of_last = recipes.of_shape(last)
        of_alike = recipes.of_shape(alike[-1]) if alike else of_last
        seconds += len(set(first_sizes)) * of_last + (len(family) - len(set(first_sizes))) * of_alike
    return seconds
