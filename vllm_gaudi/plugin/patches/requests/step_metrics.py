"""Adds the runner's counters to vLLM's Prometheus logger.

In both versions the entry point for stat loggers would override --disable-log-stats, even on another platform.
"""

from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.metrics import EngineCounters
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.metrics.loggers:PrometheusStatLogger.__init__")
def create(original: Original, logger: PrometheusStatLogger, *args: object, **kwargs: object) -> None:
    original(logger, *args, **kwargs)
    _counters_of(logger)  # so that they show from the start


@patch("vllm.v1.metrics.loggers:PrometheusStatLogger.record")
def record(
    original: Original,
    logger: PrometheusStatLogger,
    scheduler_stats: SchedulerStats | None,
    *args: object,
    engine_idx: int = 0,
    **kwargs: object,
) -> None:
    original(logger, scheduler_stats, *args, engine_idx=engine_idx, **kwargs)
    if scheduler_stats is not None and scheduler_stats.cudagraph_stats is not None:
        _counters_of(logger)[engine_idx].add(scheduler_stats.cudagraph_stats)


def _counters_of(logger: PrometheusStatLogger) -> dict[int, EngineCounters]:
    model = str(logger.vllm_config.model_config.served_model_name)
    return companion(logger, "counters", lambda: {each: EngineCounters(model, each) for each in logger.engine_indexes})
