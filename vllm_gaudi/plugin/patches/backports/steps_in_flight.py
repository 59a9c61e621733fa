"""Keeps one more step in flight than a pipeline has stages, so that the first stage never waits for the host."""

from vllm.config import VllmConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.config:VllmConfig.max_concurrent_batches")
def max_concurrent_batches(original: Original, config: VllmConfig) -> int:
    if config.scheduler_config.async_scheduling:
        return config.parallel_config.pipeline_parallel_size + 1
    return original(config)
