"""The runner's figures on vLLM's /metrics.

They ride to the front end in the step's CUDAGraphStat, the one record of a runner that vLLM passes through unread,
under any executor. Its token counts keep their meaning, and its mode string carries the rest.
"""

import functools
from typing import Any

from prometheus_client import Counter
from vllm.compilation.cuda_graph import CUDAGraphStat

from vllm_gaudi.runner.monitor import STAGES, Monitor


class StepStats:
    """In the worker: what the monitor has added since the last step."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self._sent = self._totals()

    def _totals(self) -> tuple[int, ...]:
        monitor = self.monitor
        micros = (int(seconds * 1e6) for seconds in monitor.seconds.values())
        return (monitor.real_tokens, monitor.padded_tokens, monitor.compiles, *micros)

    def take(self) -> CUDAGraphStat:
        before, self._sent = self._sent, self._totals()
        real, padding, *rest = map(int.__sub__, self._sent, before)
        return CUDAGraphStat(real, real + padding, padding, " ".join(map(str, rest)))


@functools.cache
def _counters() -> tuple[Counter, Counter, Counter, Counter]:
    labels = ["model_name", "engine"]
    return (
        Counter("vllm_gaudi:real_tokens", "Tokens run through the model, without padding.", labels),
        Counter("vllm_gaudi:padded_tokens", "Tokens added to fill buckets.", labels),
        Counter("vllm_gaudi:compiles_after_warmup", "Graphs or shapes compiled while serving.", labels),
        Counter("vllm_gaudi:stage_seconds", "Host time in each runner stage.", [*labels, "stage"]),
    )


class EngineCounters:
    """In the front end: one engine's counters. They exist, at zero, from the start."""

    def __init__(self, model: str, engine: int) -> None:
        real, padded, compiles, seconds = _counters()
        self.real, self.padded, self.compiles = (counter.labels(model, engine) for counter in (real, padded, compiles))
        self.stages = [seconds.labels(model, engine, stage) for stage in STAGES]

    def add(self, stats: Any) -> None:
        compiles, *micros = map(int, stats.runtime_mode.split())
        self.real.inc(stats.num_unpadded_tokens)
        self.padded.inc(stats.num_paddings)
        self.compiles.inc(compiles)
        for counter, spent in zip(self.stages, micros, strict=True):
            counter.inc(spent / 1e6)
