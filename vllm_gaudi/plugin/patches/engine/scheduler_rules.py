"""Puts our rules in front of whichever scheduler vLLM or `--scheduler-cls` has chosen. Both versions need this."""

from collections.abc import Callable
from functools import partial

from vllm.config import SchedulerConfig
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.scheduler.build import build_scheduler


@patch("vllm.config:SchedulerConfig.get_scheduler_cls")
def get_scheduler_cls(original: Original, config: SchedulerConfig) -> Callable[..., Scheduler]:
    return partial(build_scheduler, original(config))
