"""Keeps the offloading connector's scheduler from ending the engine at an abort or a reset of the cache."""

import copy
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_gaudi.plugin.patches.patch import Original, patch

_SCHEDULER = "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler:OffloadingConnectorScheduler"


@patch(f"{_SCHEDULER}._calc_num_offloadable_tokens")
def count_tokens_to_store(original: Original, scheduler: object, status: Any, computed_tokens: int) -> int:
    """It would store all of a finished request's tokens, also from blocks that it never wrote or has given up."""
    return 0 if status.req.is_finished() else original(scheduler, status, computed_tokens)


@patch(f"{_SCHEDULER}.build_connector_meta")
def plan_jobs(original: Original, scheduler: Any, plan: SchedulerOutput) -> object:
    """A request that a reset has preempted can start a load in the same step, which is no store to flush."""
    loading = {job.req_id for job in scheduler._current_batch_load_jobs.values()}
    if plan.preempted_req_ids and plan.preempted_req_ids & loading:
        plan = copy.copy(plan)
        plan.preempted_req_ids = set(plan.preempted_req_ids or ()) - loading
    return original(scheduler, plan)


@patch(f"{_SCHEDULER}.reset_cache")
def reset_cache(original: Original, scheduler: Any) -> None:
    """No step may have come since the last reset."""
    unsent = scheduler._current_batch_jobs_to_flush
    scheduler._current_batch_jobs_to_flush = set()
    original(scheduler)
    scheduler._current_batch_jobs_to_flush |= unsent
