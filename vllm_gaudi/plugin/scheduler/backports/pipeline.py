"""Defines two rules that 0.36.0 has itself, and that 0.26.0 lacks in the format of scheduler output that we use."""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.request import Request

from vllm_gaudi.plugin.scheduler.rule import AdmissionRule, Rule


class LateResume(AdmissionRule):
    """Resumes no preempted request while a step of its own is still in flight.

    It would resume without the token that is under way, sample that position again, and get both tokens.
    """

    _preempted: tuple[Request, ...] = ()

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.parallel_config.pipeline_parallel_size > 1

    @override
    def _preempt_request(self, request: Request, timestamp: float) -> None:
        super()._preempt_request(request, timestamp)
        self._preempted += (request,)

    def most_running(self) -> int:
        self._preempted = tuple(filter(_is_in_flight, self._preempted))
        return min(super().most_running(), len(self.running)) if self._preempted else super().most_running()


def _is_in_flight(request: Request) -> bool:
    return request.num_in_flight_tokens > 0 and not request.is_finished()


class Stagger(Rule):
    """Keeps the stages busy with different requests.

    Each step would take every decoding request, and so wait for all of the step before. With three stages, a grammar's
    mask would also be made before the request's last token is known.
    """

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return LateResume.is_needed(config) and bool(config.scheduler_config.async_scheduling)

    @override
    def _update_after_schedule(self, plan: SchedulerOutput) -> None:
        super()._update_after_schedule(plan)
        for request_id in plan.num_scheduled_tokens:
            request = self.requests[request_id]
            if not request.is_prefill_chunk:
                request.next_decode_eligible_step = self.current_step + self.parallel_config.pipeline_parallel_size

    @override
    def _make_cached_request_data(self, running: list[Request], *args: Any) -> CachedRequestData:
        # Or each request that has skipped a step is sent with all its tokens.
        self.prev_step_scheduled_req_ids.update(request.request_id for request in running)
        return super()._make_cached_request_data(running, *args)
