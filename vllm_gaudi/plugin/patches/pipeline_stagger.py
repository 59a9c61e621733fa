"""Keeps a pipeline's stages busy with different requests, and one more step in flight than there are stages.

Target: `AsyncScheduler._update_after_schedule` and `_make_cached_request_data`, and
    `VllmConfig.max_concurrent_batches`.
Reason: in the format that we use, each step takes every decoding request, and so waits for all of the step before.
    With three stages, a grammar's mask would also be made before the request's last token is known.
Versions: 0.26.0. 0.35.0 does this itself.
Remove when: 0.26.0 is no longer supported.
"""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original_update = vars(AsyncScheduler)["_update_after_schedule"]
    original_count = vars(VllmConfig)["max_concurrent_batches"].fget
    if installed.staggers_decodes or getattr(original_update, "gaudi_patch", False):
        return

    @functools.wraps(original_update)
    def update_after_schedule(self: Any, output: Any) -> None:
        original_update(self, output)
        for request_id in output.num_scheduled_tokens if self.use_pp else ():
            if not self.requests[request_id].is_prefill_chunk:
                self.requests[request_id].next_decode_eligible_step = self.current_step + self.pp_size

    def make_cached_request_data(self: Any, running: Any, *args: Any, **kwargs: Any) -> Any:
        if self.use_pp:  # or each request that has skipped a step is sent with all its tokens
            self.prev_step_scheduled_req_ids.update(request.request_id for request in running)
        return super(AsyncScheduler, self)._make_cached_request_data(running, *args, **kwargs)

    def max_concurrent_batches(self: Any) -> int:
        stages = self.parallel_config.pipeline_parallel_size
        return stages + 1 if self.scheduler_config.async_scheduling else original_count(self)

    update_after_schedule.gaudi_patch = True  # type: ignore[attr-defined]
    AsyncScheduler._update_after_schedule = update_after_schedule
    AsyncScheduler._make_cached_request_data = make_cached_request_data
    VllmConfig.max_concurrent_batches = property(max_concurrent_batches)
