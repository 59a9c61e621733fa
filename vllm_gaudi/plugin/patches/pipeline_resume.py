"""Resumes no preempted request in a pipeline while a step of its own is still in flight.

Target: `Scheduler._preempt_request` and `schedule`.
Reason: it would resume without the token that is under way, sample that position again, and get both tokens.
Versions: 0.26.0. 0.35.0 waits itself.
Remove when: 0.26.0 is no longer supported.
"""

import functools
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original_preempt = vars(Scheduler)["_preempt_request"]
    original_schedule = vars(Scheduler)["schedule"]
    if installed.staggers_decodes or getattr(original_schedule, "gaudi_patch", False):
        return

    @functools.wraps(original_preempt)
    def preempt_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original_preempt(self, request, *args, **kwargs)
        if self.use_pp:
            self.gaudi_preempted = [*self.gaudi_preempted, request]

    @functools.wraps(original_schedule)
    def schedule(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.gaudi_preempted:
            self.gaudi_preempted = [each for each in self.gaudi_preempted if _is_in_flight(each)]
            most_running = self.scheduler_config.max_num_seqs
            self.max_num_running_reqs = len(self.running) if self.gaudi_preempted else most_running
        return original_schedule(self, *args, **kwargs)

    schedule.gaudi_patch = True  # type: ignore[attr-defined]
    Scheduler.gaudi_preempted = ()
    Scheduler._preempt_request = preempt_request
    Scheduler.schedule = schedule


def _is_in_flight(request: Any) -> bool:
    return request.num_in_flight_tokens > 0 and not request.is_finished()
