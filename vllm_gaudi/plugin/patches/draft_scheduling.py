"""Keeps a speculating scheduler from two plans that would kill the engine.

Target: `Scheduler.__init__`, and that instance's `schedule`.
Reason: it pads a new request that has one token left with drafts that do not exist. Near the length limit, or under
    --long-prefill-token-threshold, its counts then go negative. And a request that waits a step at the length limit is
    not counted against --max-loras, so that one adapter too many is admitted.
Versions: 0.26.0. Speculation is refused on 0.35.0.
Remove when: vLLM counts both rightly.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


def apply() -> None:
    original = vars(Scheduler)["__init__"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.vllm_config.speculative_config is None:
            return
        # It pads nothing if it has a number of drafts for each batch size.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (1 + self.max_num_running_reqs)
        if self.lora_config:
            self.schedule = _admitting_none_while_one_waits(self, self.schedule)

    __init__.gaudi_patch = True  # type: ignore[attr-defined]
    Scheduler.__init__ = __init__


def _admitting_none_while_one_waits(scheduler: Any, schedule: Callable[..., Any]) -> Callable[..., Any]:
    most_running = scheduler.max_num_running_reqs

    def plan(*args: Any, **kwargs: Any) -> Any:
        one_waits = any(request.num_computed_tokens + 1 >= scheduler.max_model_len for request in scheduler.running)
        scheduler.max_num_running_reqs = len(scheduler.running) if one_waits else most_running
        return schedule(*args, **kwargs)

    return plan
