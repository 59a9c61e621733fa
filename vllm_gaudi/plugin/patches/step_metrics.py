"""Adds the runner's counters to vLLM's Prometheus logger.

Target: `PrometheusStatLogger.__init__` and `record`.
Reason: the entry point for stat loggers would override --disable-log-stats, even where this plugin steps aside.
Versions: 0.26.0, 0.35.0.
Remove when: a platform can add a stat logger of its own.
"""

import functools
from typing import Any

from vllm.v1.metrics.loggers import PrometheusStatLogger

from vllm_gaudi.plugin.frontend.metrics import EngineCounters


def apply() -> None:
    original_init = PrometheusStatLogger.__init__
    original_record = vars(PrometheusStatLogger)["record"]
    if getattr(original_record, "gaudi_patch", False):
        return

    @functools.wraps(original_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        model = self.vllm_config.model_config.served_model_name
        self.gaudi_counters = {engine: EngineCounters(model, engine) for engine in self.engine_indexes}

    @functools.wraps(original_record)
    def record(self: Any, scheduler_stats: Any, *args: Any, engine_idx: int = 0, **kwargs: Any) -> None:
        original_record(self, scheduler_stats, *args, engine_idx=engine_idx, **kwargs)
        if scheduler_stats is not None and scheduler_stats.cudagraph_stats is not None:
            self.gaudi_counters[engine_idx].add(scheduler_stats.cudagraph_stats)

    record.gaudi_patch = True  # type: ignore[attr-defined]
    PrometheusStatLogger.__init__ = __init__
    PrometheusStatLogger.record = record
