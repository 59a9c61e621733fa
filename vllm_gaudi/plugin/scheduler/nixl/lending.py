"""Follows the prompts that a prefill server computes for others."""

import secrets
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.utils import yield_req_data
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_gaudi.features.transfer.remote.messages import Copy, Loan
from vllm_gaudi.plugin.scheduler.nixl.digest import prompt_digest
from vllm_gaudi.step.buckets import cdiv


@dataclass
class _Prompt:
    request: Request
    pages: list[int] = field(default_factory=list)
    copied: int = 0  # pages
    loan: Loan | None = None  # once its last token is scheduled


class Lending:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._prompts: dict[str, _Prompt] = {}

    def admit(self, request: Request) -> None:
        """A request that was preempted starts anew. If it had begun to answer, its last page could be another's."""
        self._prompts.pop(request.request_id, None)
        if not request.num_output_tokens:
            self._prompts[request.request_id] = _Prompt(request)

    def copies_of(self, plan: SchedulerOutput) -> list[Copy]:
        """Gives the pages that the step fills, with any hits of the prefix cache before them."""
        copies = []
        for request_id, new_pages, _ in yield_req_data(plan):
            prompt = self._prompts.get(request_id)
            if prompt is None or prompt.loan:
                continue
            request = prompt.request
            prompt.pages += new_pages[0] if new_pages else []
            computed = request.num_computed_tokens + plan.num_scheduled_tokens[request_id]
            filled = computed // self._block_size
            if computed >= request.num_prompt_tokens:
                filled = cdiv(request.num_prompt_tokens, self._block_size)
                prompt.loan = Loan(secrets.token_hex(16), prompt_digest(request), prompt.pages[:filled])
            if filled > prompt.copied:
                copies.append(Copy(prompt.pages[prompt.copied : filled], prompt.loan))
                prompt.copied = filled
        return copies

    def finish(self, request: Request, pages: list[int]) -> Loan | None:
        """Gives the request's loan, if it still holds those pages."""
        prompt = self._prompts.pop(request.request_id, None)
        loan = prompt.loan if prompt else None
        return loan if loan and pages[: len(loan.pages)] == loan.pages else None
