"""Puts the runner's figures on vLLM's /metrics.

They ride to the front end in a CUDAGraphStat, the one record of a runner that vLLM passes through unread, under any
executor. Its token counts keep their meaning, and its mode string carries the rest as JSON.
"""

import functools
from importlib import metadata

import msgspec
from prometheus_client import Counter, Gauge
from vllm.compilation.cuda_graph import CUDAGraphStat

from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.runner.monitor import STAGES, Totals

_LABELS = ("model_name", "engine")


class WorkerState(msgspec.Struct):
    device: str
    card: str
    software: str
    used_bytes: int
    total_bytes: int
    warmup_seconds: float


class _Rest(msgspec.Struct):
    late_compiles: int
    stage_seconds: dict[str, float]
    warmup_progress: float
    state: WorkerState | None


def to_stats(added: Totals, warmup_progress: float, state: WorkerState | None = None) -> CUDAGraphStat:
    """Packs the figures, in the worker."""
    rest = msgspec.json.encode(_Rest(added.late_compiles, added.stage_seconds, warmup_progress, state)).decode()
    return CUDAGraphStat(added.real_tokens, added.real_tokens + added.padded_tokens, added.padded_tokens, rest)


@functools.cache  # the registry takes each name once
def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"vllm_gaudi:{name}", meaning, (*_LABELS, *labels))


@functools.cache
def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"vllm_gaudi:{name}", meaning, (*_LABELS, *labels), multiprocess_mode="mostrecent")


@functools.cache
def _version() -> str:
    return metadata.version("vllm-gaudi")


class EngineCounters:
    """Holds one engine's metrics, in the front end. The counters exist, at zero, from the start."""

    def __init__(self, model: str, engine: int) -> None:
        labels = (model, engine)
        self._labels = labels
        self._real = _counter("real_tokens", "Tokens run through the model, without padding.").labels(*labels)
        self._padded = _counter("padded_tokens", "Tokens added to fill buckets.").labels(*labels)
        self._compiles = _counter("compiles_after_warmup", "Graphs or shapes compiled while serving.").labels(*labels)
        seconds = _counter("stage_seconds", "Host time in each runner stage.", "stage")
        self._seconds = {stage: seconds.labels(*labels, stage) for stage in STAGES}
        self._progress = None
        if current_settings().quick_warmup:
            self._progress = _gauge("warmup_progress", "Share of the finer shapes that is compiled.").labels(*labels)

    def add(self, stats: CUDAGraphStat) -> None:
        rest = msgspec.json.decode(stats.runtime_mode, type=_Rest)
        self._real.inc(stats.num_unpadded_tokens)
        self._padded.inc(stats.num_paddings)
        self._compiles.inc(rest.late_compiles)
        for stage, seconds in rest.stage_seconds.items():
            self._seconds[stage].inc(seconds)
        if self._progress is not None:
            self._progress.set(rest.warmup_progress)
        if rest.state:
            self._show(rest.state)

    def _show(self, state: WorkerState) -> None:
        info = {"device": state.device, "card": state.card, "software": state.software, "version": _version()}
        _gauge("device_info", "1 for the device in use.", *info).labels(*self._labels, *info.values()).set(1)
        for name, meaning, value in (
            ("device_memory_used_bytes", "Memory in use on the device, or on the host.", state.used_bytes),
            ("device_memory_total_bytes", "All memory of the device, or of the host.", state.total_bytes),
            ("warmup_seconds", "What warm-up took before the server was ready.", state.warmup_seconds),
        ):
            _gauge(name, meaning).labels(*self._labels).set(value)
