"""Watches the stages: their time, the padding, and any compile after warm-up."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from vllm_gaudi.compile.compiler import count_traces
from vllm_gaudi.log import logger
from vllm_gaudi.step.shapes import Recipe, Shape
from vllm_gaudi.step.types import ExtraLaunch

STAGES = ("prepare", "forward", "sample", "callback")
T = TypeVar("T")


@dataclass
class Totals:
    real_tokens: int = 0
    padded_tokens: int = 0
    late_compiles: int = 0
    stage_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))


class Monitor:
    def __init__(self, compiles_per_shape: bool) -> None:
        self.totals = Totals()  # since they were last taken
        self.late_compiles = 0  # since `start`
        self.recipes: set[Recipe] = set()  # all that have run
        self.profiling = False
        self._compiles_per_shape = compiles_per_shape
        self._serving = False
        self._strict = False
        self._traces = count_traces()

    def start(self, strict: bool = False) -> None:
        """Warm-up is over. If `strict`, a compile from now on is an error."""
        self.totals = Totals()
        self.late_compiles = 0
        self._serving = True
        self._strict = strict
        self._traces = count_traces()

    def take_totals(self) -> Totals:
        totals = self.totals
        self.totals = Totals()
        return totals

    @contextlib.contextmanager
    def planned_compiles(self) -> Iterator[None]:
        """Steps within this are warm-up: they may compile, and add to no total."""
        totals = self.take_totals()
        serving = self._serving
        self._serving = False
        try:
            yield
        finally:
            self.totals = totals
            self._serving = serving

    def timed(self, stage: str, function: Callable[..., T], *args: object) -> T:
        started = time.perf_counter()
        if self.profiling:
            with torch.profiler.record_function(f"vllm_gaudi.{stage}"):
                result = function(*args)
        else:
            result = function(*args)
        seconds = time.perf_counter() - started
        self.totals.stage_seconds[stage] += seconds
        return result

    def ran(self, shape: Shape, num_tokens: int, launches: Sequence[ExtraLaunch] = ()) -> None:
        self.totals.real_tokens += num_tokens
        self.totals.padded_tokens += shape.tokens - num_tokens
        recipes = {*shape.recipes(), *(launch.recipe for launch in launches)}
        new_recipes = recipes - self.recipes
        self.recipes |= new_recipes
        new_traces = count_traces() - self._traces
        self._traces += new_traces
        compiles = max(new_traces, len(new_recipes) * self._compiles_per_shape)
        if compiles and self._serving:
            self.late_compiles += compiles
            self.totals.late_compiles += compiles
            message = f"Compiled after warm-up: {', '.join(map(str, sorted(new_recipes or recipes)))}"
            if self._strict:
                raise RuntimeError(f"{message}. VLLM_FULL_WARMUP makes this an error.")
            logger.warning(message)
