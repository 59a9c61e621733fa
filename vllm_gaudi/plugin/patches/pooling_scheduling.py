"""Lets a pooling model's steps overlap when texts are short, and finish a text of exactly --max-model-len tokens.

Target: `Scheduler.__init__`, and that instance's `schedule`.
Reason: a text holds one of --max-num-seqs until its result is read, so a step that took them all would leave the next
    one empty. And 0.26.0 keeps the last position free for a sampled token, so that a chunked text would wait for ever.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM does neither.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original = vars(Scheduler)["__init__"]
    if getattr(original, "gaudi_pooling", False):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.vllm_config.model_config.runner_type != "pooling":
            return
        self.num_sampled_tokens_per_step = 0
        if self.scheduler_config.async_scheduling:
            self.schedule = _admitting_half(self, self.schedule)

    __init__.gaudi_pooling = True  # type: ignore[attr-defined]
    Scheduler.__init__ = __init__


def _admitting_half(scheduler: Any, schedule: Callable[..., Any]) -> Callable[..., Any]:
    most_running = getattr(scheduler, installed.admission_limit)

    def plan(*args: Any, **kwargs: Any) -> Any:
        limit = min(most_running, len(scheduler.running) + (most_running + 1) // 2)
        setattr(scheduler, installed.admission_limit, limit)
        return schedule(*args, **kwargs)

    return plan
