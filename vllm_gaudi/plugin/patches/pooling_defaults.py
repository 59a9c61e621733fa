"""Gives a pooling model the delay that any other has, and on the CPU steps that are small enough to be fast.

Target: `EngineArgs.create_engine_config`.
Reason: vLLM's default for pooling is to wait for each step, and offline to take 8,192 tokens in one. By the time a
    platform sees the config, it cannot tell those defaults from the user's choice.
Versions: 0.26.0, 0.35.0.
Remove when: a platform can choose them.
"""

import functools
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.config.settings import current_settings

_CPU_STEP_TOKENS = 2048  # as a server's default. A larger step's activations leave the processor's cache.


def apply() -> None:
    original = vars(EngineArgs)["create_engine_config"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.v1.executor import Executor

        has_own_step_size = self.max_num_batched_tokens is not None
        config = original(self, *args, **kwargs)
        model = config.model_config
        scheduler = config.scheduler_config
        if model.runner_type != "pooling":
            return config
        if self.async_scheduling is None and current_settings().delayed_sampling:
            scheduler.async_scheduling = Executor.get_class(config).supports_async_scheduling()
        if config.device_config.device_type == "cpu" and model.attn_type == "encoder_only" and not has_own_step_size:
            enough = max(_CPU_STEP_TOKENS, model.max_model_len, scheduler.max_num_seqs)
            scheduler.max_num_batched_tokens = min(scheduler.max_num_batched_tokens, enough)
        return config

    create_engine_config.gaudi_patch = True  # type: ignore[attr-defined]
    EngineArgs.create_engine_config = create_engine_config
