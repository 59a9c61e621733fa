"""Counts the adapters of all running requests against --max-loras.

0.26.0 counts only those that it has scheduled for this step. A request can sit out a step, as when it waits for room
for an image. One adapter too many is then admitted, and the next step kills the engine.
"""

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.scheduler.rule import Rule


class AdapterSlots(Rule):
    """While a step is planned, every waiting request is taken for blocked, so that vLLM asks whether it may start."""

    _in_use: set[int] | None = None  # only while a step is planned

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.lora_config is not None

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        self._in_use = {request.lora_request.lora_int_id for request in self.running if request.lora_request}
        plan = super().schedule(throttle_prefills)
        self._in_use = None
        return plan

    @override
    def _is_blocked_waiting_status(self, status: RequestStatus) -> bool:  # type: ignore[override]
        return self._in_use is not None or super()._is_blocked_waiting_status(status)

    @override
    def _try_promote_blocked_waiting_request(self, request: Request) -> bool:
        is_blocked = super()._is_blocked_waiting_status(request.status)
        if is_blocked and not super()._try_promote_blocked_waiting_request(request):
            return False
        if request.lora_request is None:
            return True
        assert self._in_use is not None
        if len(self._in_use) < present(self.lora_config).max_loras:
            self._in_use.add(request.lora_request.lora_int_id)
        return request.lora_request.lora_int_id in self._in_use
