"""Preempts no request in the step that has scheduled it.

Under --scheduling-policy priority, both versions go through the running requests in their order of admission, and
preempt the least important of all. If that one has had its turn, its new blocks are already in the prefix cache. They
are never written, so a later hit reads another request's keys.
"""

import math
from itertools import pairwise

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_gaudi.plugin.scheduler.rule import Rule


class PriorityOrder(Rule):
    """The least important request comes last, so it has never had its turn when it is preempted."""

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.scheduler_config.policy == "priority"

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self.running.sort(key=lambda request: (request.priority, request.arrival_time))
        for earlier, later in pairwise(self.running):
            # The choices of one request arrive together, and of equals vLLM would preempt the first.
            if later.priority == earlier.priority and later.arrival_time <= earlier.arrival_time:
                later.arrival_time = math.nextafter(earlier.arrival_time, math.inf)
        return super().schedule(throttle_prefills)
