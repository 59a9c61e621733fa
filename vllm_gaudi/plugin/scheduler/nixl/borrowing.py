"""Follows the requests whose prompts a decode server gets from others."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import ValidationError
from vllm.v1.request import Request

from vllm_gaudi.features.transfer.remote.messages import RENEW, RETURN, Address, Loan, Notice, Pull
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend.transfer_params import Lent
from vllm_gaudi.plugin.scheduler.nixl.digest import prompt_digest
from vllm_gaudi.step.buckets import cdiv

_RENEWALS_A_LEASE = 6


@dataclass
class _Claim:
    lender: Address
    loan: Loan
    has_siblings: bool  # which need the same loan, so that it is left to end by itself
    is_pulled: bool = False

    def notice(self, kind: bytes) -> Notice:
        return Notice(self.lender, kind + self.loan.id.encode())


class Borrowing:
    def __init__(self, block_size: int, lease_seconds: float) -> None:
        self._block_size = block_size
        self._renewal_seconds = lease_seconds / _RENEWALS_A_LEASE
        self._renew_at = 0.0
        self._claims: dict[str, _Claim] = {}
        self.notices: list[Notice] = []  # for the next step

    def add(self, request: Request) -> None:
        """vLLM also sends a request that it has refused, unchecked and without its prompt, so that its loan ends."""
        try:
            lent = Lent.model_validate(request.kv_transfer_params)
        except ValidationError:
            return
        lender = Address(lent.remote_host, lent.remote_port, lent.remote_engine_id)
        loan = Loan(lent.remote_request_id, lent.remote_prompt_digest, lent.remote_block_ids[0])
        claim = _Claim(lender, loan, lent.has_siblings)
        has_all_pages = len(loan.pages) == cdiv(request.num_prompt_tokens, self._block_size)
        if request.abort_immediately:
            self.notices.append(claim.notice(RETURN))
        elif loan.prompt_digest != prompt_digest(request):
            logger.warning("Request %r is computed here: its prefill server had another prompt.", request.request_id)
        elif not has_all_pages:
            logger.warning("Request %r is computed here: its prefill server has other blocks.", request.request_id)
        else:
            self._claims[request.request_id] = claim
            self.notices.append(claim.notice(RENEW))

    def missing_tokens(self, request: Request, computed_tokens: int) -> int:
        if request.request_id not in self._claims or present(request.sampling_params).skip_reading_prefix_cache:
            return 0
        return request.num_prompt_tokens - computed_tokens

    def pull_for(self, request: Request, pages: list[int], missing_tokens: int) -> Pull | None:
        """The request has got its pages."""
        claim = self._claims.get(request.request_id)
        if claim is None or not missing_tokens:
            self.give_back([request.request_id])
            return None
        claim.is_pulled = True
        first = (request.num_prompt_tokens - missing_tokens) // self._block_size
        return Pull(request.request_id, claim.lender, claim.loan, pages[first : len(claim.loan.pages)])

    def finish(self, request: Request) -> None:
        """A pull that is under way runs to its end."""
        claim = self._claims.get(request.request_id)
        if claim and not claim.is_pulled:
            self.give_back([request.request_id])

    def give_back(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            claim = self._claims.pop(request_id, None)
            if claim and not claim.has_siblings:
                self.notices.append(claim.notice(RETURN))

    def take_notices(self) -> list[Notice]:
        notices = self.notices
        self.notices = []
        if time.monotonic() > self._renew_at:
            self._renew_at = time.monotonic() + self._renewal_seconds
            notices += [claim.notice(RENEW) for claim in self._claims.values()]
        return notices
