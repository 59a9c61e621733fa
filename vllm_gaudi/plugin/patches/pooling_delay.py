"""Has a pooling model launch each step before the last one's results are read, as any other model does.

Target: `EngineArgs.create_engine_config`.
Reason: vLLM turns that off by default for pooling. By the time a platform sees the config, it cannot tell that default
    from --no-async-scheduling.
Versions: 0.26.0, 0.35.0.
Remove when: a platform can choose the default.
"""

import functools
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.config.settings import current_settings


def apply() -> None:
    original = vars(EngineArgs)["create_engine_config"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.v1.executor import Executor

        config = original(self, *args, **kwargs)
        pools = config.model_config.runner_type == "pooling"
        if pools and self.async_scheduling is None and current_settings().delayed_sampling:
            config.scheduler_config.async_scheduling = Executor.get_class(config).supports_async_scheduling()
        return config

    create_engine_config.gaudi_patch = True  # type: ignore[attr-defined]
    EngineArgs.create_engine_config = create_engine_config
