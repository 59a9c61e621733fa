"""Ends a request when its grammar ends.

Target: `check_stop`, as `vllm.v1.core.sched.scheduler` calls it.
Reason: with `ignore_eos` or `min_tokens` a request runs on past its grammar's last token. 0.26.0 then fails it with a
    500, and 0.35.0 adds text that no grammar holds.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM stops a request whose grammar has terminated.
"""

import functools
from typing import Any

from vllm.v1.core.sched import scheduler
from vllm.v1.request import RequestStatus


def apply() -> None:
    original = scheduler.check_stop
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def check_stop(request: Any, max_model_len: int) -> bool:
        if original(request, max_model_len):
            return True
        if not request.use_structured_output:
            return False
        # Short of min_tokens, the sampler picks a stop token only if the grammar leaves nothing else.
        if request.output_token_ids[-1] not in request.sampling_params.all_stop_token_ids:
            return False
        request.status = RequestStatus.FINISHED_STOPPED
        return True

    check_stop.gaudi_patch = True  # type: ignore[attr-defined]
    scheduler.check_stop = check_stop
