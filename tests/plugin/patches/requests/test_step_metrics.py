from types import SimpleNamespace


def scenario():
    from prometheus_client import REGISTRY
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    from vllm_gaudi.plugin.frontend.metrics import to_stats
    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import step_metrics
    from vllm_gaudi.runner.monitor import Monitor

    PrometheusStatLogger.__init__ = lambda self, **fields: vars(self).update(fields)
    PrometheusStatLogger.record = lambda *args, **kwargs: None
    install(step_metrics)
    config = SimpleNamespace(model_config=SimpleNamespace(served_model_name="m"))
    logger = PrometheusStatLogger(vllm_config=config, engine_indexes=[0])
    monitor = Monitor(True)
    monitor.totals.late_compiles = 3
    for _ in range(2):
        logger.record(SimpleNamespace(cudagraph_stats=to_stats(monitor.take_totals(), 1.0)), None)
    return REGISTRY.get_sample_value("vllm_gaudi:compiles_after_warmup_total", {"model_name": "m", "engine": "0"})


def test_each_compile_is_counted_once(in_vllm):
    assert in_vllm(scenario) == 3
