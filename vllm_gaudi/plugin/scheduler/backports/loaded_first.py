"""Starts the requests whose blocks a connector has loaded before any other.

They cannot be preempted. In 0.26.0, one ahead of them that needs their blocks holds up all requests for ever.
"""

from collections import deque
from typing import NamedTuple, cast

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request

from vllm_gaudi.plugin.scheduler.rule import Rule


class _Overtaking(NamedTuple):
    """It has what the scheduler asks of the queue that comes next."""

    requests: deque[Request]
    queue: RequestQueue

    def peek_request(self) -> Request:
        return self.requests[0]

    def pop_request(self) -> Request:
        self.queue.remove_request(self.requests[0])
        return self.requests.popleft()


class LoadedFirst(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.kv_transfer_config is not None

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._holders = deque(request for request in self.skipped_waiting if request.num_computed_tokens)
        return super().schedule(throttle_prefills)

    @override
    def _select_waiting_queue_for_scheduling(self) -> RequestQueue | None:
        if self._holders:
            return cast(RequestQueue, _Overtaking(self._holders, self.skipped_waiting))
        return super()._select_waiting_queue_for_scheduling()
