"""Gives a pooling model the delay that any other has, and on the CPU steps that are small enough to be fast.

In both versions the default for pooling is to wait for each step, and offline to take 8,192 tokens in one. By the time
a platform sees the config, it cannot tell those defaults from the user's choice.
"""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.executor import Executor

from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.plugin.patches.patch import Original, patch

_CPU_STEP_TOKENS = 2048  # as a server's default. A larger step's activations leave the processor's cache.


@patch("vllm.engine.arg_utils:EngineArgs.create_engine_config")
def create_engine_config(original: Original, flags: EngineArgs, *args: object, **kwargs: object) -> VllmConfig:
    has_own_step_size = flags.max_num_batched_tokens is not None
    config = original(flags, *args, **kwargs)
    model = config.model_config
    scheduler = config.scheduler_config
    if model.runner_type != "pooling":
        return config
    if flags.async_scheduling is None and current_settings().delayed_sampling:
        scheduler.async_scheduling = Executor.get_class(config).supports_async_scheduling()
    if config.device_config.device_type == "cpu" and model.attn_type == "encoder_only" and not has_own_step_size:
        enough = max(_CPU_STEP_TOKENS, model.max_model_len, scheduler.max_num_seqs)
        scheduler.max_num_batched_tokens = min(scheduler.max_num_batched_tokens, enough)
    return config
