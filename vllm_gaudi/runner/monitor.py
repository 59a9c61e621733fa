"""Watches the stages: their time, the padding, and any compile after warm-up."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from vllm_gaudi.compile.compiler import traces
from vllm_gaudi.log import logger
from vllm_gaudi.step.layout import Shape

STAGES = ("prepare", "forward", "sample", "callback")
T = TypeVar("T")


class Monitor:
    """All figures are totals since `start`."""

    def __init__(self, compiles_per_shape: bool) -> None:
        self.profiling = False
        self.shapes: set[tuple[str | int, ...]] = set()
        self._compiles_per_shape = compiles_per_shape
        self._serving = self._strict = False
        self._reset()

    def start(self, strict: bool = False) -> None:
        """Warm-up is over. If `strict`, a compile from now on is an error."""
        self._serving, self._strict = True, strict
        self._reset()

    def _reset(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.real_tokens = self.padded_tokens = self.compiles = 0
        self._traces = traces()

    def timed(self, stage: str, function: Callable[..., T], *args: Any) -> T:
        started = time.perf_counter()
        if self.profiling:
            with torch.profiler.record_function(f"vllm_gaudi.{stage}"):
                result = function(*args)
        else:
            result = function(*args)
        self.seconds[stage] += time.perf_counter() - started
        return result

    def ran(self, shape: Shape, real_tokens: int) -> None:
        self.real_tokens += real_tokens
        self.padded_tokens += shape.tokens - real_tokens
        new_shapes = shape.parts() - self.shapes
        self.shapes |= new_shapes
        before, self._traces = self._traces, traces()
        compiles = max(self._traces - before, len(new_shapes) * self._compiles_per_shape)
        if compiles and self._serving:
            self.compiles += compiles
            message = f"Compiled after warm-up: {sorted(new_shapes or shape.parts())}"
            if self._strict:
                raise RuntimeError(f"{message}. VLLM_FULL_WARMUP makes this an error.")
            logger.warning(message)
