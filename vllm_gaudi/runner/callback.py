"""Stage 4 waits for the copy and trims the padding. It reads only its snapshot, so any thread may run it."""

from collections.abc import Callable

from vllm_gaudi.step.head import Pending
from vllm_gaudi.step.types import StepResult


def callback(pending: Pending, wait_for_step: Callable[[], None] | None = None) -> Callable[[], StepResult]:
    """Does now, while the device is busy, all that needs no new token. The returned function waits and finishes."""
    request_ids = [request.id for request in pending.requests]
    request_ids += pending.prefilling

    def finish() -> StepResult:
        if wait_for_step:
            wait_for_step()
        return pending.wait(request_ids)

    return finish
