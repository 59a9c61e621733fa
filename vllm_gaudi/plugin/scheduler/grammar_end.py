"""Ends a request when its grammar ends.

With `ignore_eos` or `min_tokens` a request runs on past its grammar's last token. 0.26.0 then fails it with a 500, and
0.36.0 adds text that no grammar holds.
"""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.request import Request, RequestStatus

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.scheduler.rule import Rule


class GrammarEnd(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.model_config.runner_type == "generate"

    @override
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], *others: Any, **named: Any
    ) -> tuple[list[int], bool]:
        if not request.use_structured_output:
            return super()._update_request_with_output(request, new_token_ids, *others, **named)
        # Short of min_tokens, the sampler picks a stop token only if the grammar leaves nothing else.
        stop_tokens = present(request.sampling_params).all_stop_token_ids
        end = next((place for place, token in enumerate(new_token_ids, 1) if token in stop_tokens), len(new_token_ids))
        kept, has_stopped = super()._update_request_with_output(request, new_token_ids[:end], *others, **named)
        if kept and not has_stopped and kept[-1] in stop_tokens:
            request.status = RequestStatus.FINISHED_STOPPED
            has_stopped = True
        return kept, has_stopped
