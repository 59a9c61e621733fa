"""Has a request of a LongRoPE model computed again once it outgrows the short table; see `features.long_rope`."""

import time
from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_gaudi.plugin.features.long_rope import short_table_length
from vllm_gaudi.plugin.scheduler.rule import Rule

# A request's salt for the prefix cache begins with one of these. A short one that has no salt gets none.
_SHORT = "short:"
_LONG = "long:"


class LongRope(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return short_table_length(config) > 0

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._short_length = short_table_length(self.vllm_config)

    @override
    def add_request(self, request: Request) -> None:
        if request.cache_salt:
            _change_salt(request, _SHORT + request.cache_salt)
        self._switch_if_long(request)
        super().add_request(request)

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request in filter(self._would_pass_the_switch, self.running):
            if request.num_in_flight_tokens or self._has_outgrown(request):
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
            else:
                request.spec_token_ids = request.spec_token_ids[: self._short_length - request.num_tokens]
        plan = super().schedule(throttle_prefills)
        # Only now, since 0.26.0 cannot resume a request in the step after one that has run it.
        for request in list(filter(self._has_outgrown, self.running)):
            self.running.remove(request)
            self._preempt_request(request, time.monotonic())
        return plan

    @override
    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._switch_if_long(request)

    @override
    def _update_request_with_output(self, request: Request, *args: Any, **kwargs: Any) -> tuple[list[int], bool]:
        outcome = super()._update_request_with_output(request, *args, **kwargs)
        if request.status == RequestStatus.PREEMPTED:  # while this token was in flight
            self._switch_if_long(request)
        return outcome

    def _would_pass_the_switch(self, request: Request) -> bool:
        length = request.num_tokens_with_spec + request.num_output_placeholders
        return length > self._short_length and not _is_long(request)

    def _has_outgrown(self, request: Request) -> bool:
        return request.num_tokens > self._short_length and not _is_long(request)

    def _switch_if_long(self, request: Request) -> None:
        """The request must have no blocks."""
        if self._has_outgrown(request):
            _change_salt(request, _LONG + (request.cache_salt or ""))


def _is_long(request: Request) -> bool:
    return (request.cache_salt or "").startswith(_LONG)


def _change_salt(request: Request, salt: str) -> None:
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
