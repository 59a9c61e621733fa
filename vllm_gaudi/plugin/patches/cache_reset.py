"""Lets a request with a step in flight survive a reset of the prefix cache.

Target: `Scheduler.reset_prefix_cache` and `update_from_output`.
Reason: a reset of running requests drops the token of a step in flight but not its prompt logprobs, and an assertion
    then kills the engine. A second reset forgets the tokens that the first still had to drop. With drafts in
    flight it counts tokens where it will drop steps, and so drops later steps too.
Versions: 0.26.0. 0.35.0 drops the whole of a stale output.
Remove when: 0.26.0 is no longer supported.
"""

import functools
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original_reset = vars(Scheduler)["reset_prefix_cache"]
    original_update = vars(Scheduler)["update_from_output"]
    if not installed.counts_tokens_to_discard or getattr(original_reset, "gaudi_patch", False):
        return

    @functools.wraps(original_reset)
    def reset_prefix_cache(self: Any, reset_running_requests: bool = False, *args: Any, **kwargs: Any) -> bool:
        preempted = self.running if reset_running_requests else []
        owed = [(request, request.async_tokens_to_discard) for request in preempted]
        try:
            return original_reset(self, reset_running_requests, *args, **kwargs)
        finally:
            for request, count in owed:
                request.async_tokens_to_discard = min(request.async_tokens_to_discard, 1) + count

    @functools.wraps(original_update)
    def update_from_output(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        reports = model_runner_output.prompt_logprobs_dict
        for request_id in list(reports):
            # The request resumes without an output token, so the runner scores its prompt again.
            if request_id in self.requests and self.requests[request_id].async_tokens_to_discard:
                del reports[request_id]
        return original_update(self, scheduler_output, model_runner_output)

    reset_prefix_cache.gaudi_patch = True  # type: ignore[attr-defined]
    Scheduler.reset_prefix_cache = reset_prefix_cache
    Scheduler.update_from_output = update_from_output
