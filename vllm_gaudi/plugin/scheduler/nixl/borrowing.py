"""Follows the requests whose prompts a decode server gets from others."""

import time
from collections import Counter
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
_MOST_LEASES = 4  # or two servers that have lent each other their caches would wait for ever


@dataclass
class _Claim:
    lender: Address
    loan: Loan
    made_at: float

    def notice(self, kind: bytes) -> Notice:
        return Notice(self.lender, kind + self.loan.id.encode())


class Borrowing:
    """A request without a claim computes its prompt here. The choices of one request all claim the same loan."""

    def __init__(self, block_size: int, lease_seconds: float) -> None:
        self._block_size = block_size
        self._lease_seconds = lease_seconds
        self._renew_at = 0.0
        self._claims: dict[str, _Claim] = {}  # by request
        self._pulling: set[str] = set()
        self._claims_of_loan: Counter[str] = Counter()
        self._returned_at: dict[str, float] = {}  # by loan
        self._notices: list[Notice] = []

    @property
    def needs_steps(self) -> bool:
        return bool(self._notices or self._pulling)

    def add(self, request: Request) -> None:
        """vLLM also sends a request that it has refused, unchecked and without its prompt, so that its loan ends."""
        try:
            lent = Lent.model_validate(request.kv_transfer_params)
        except ValidationError:
            return
        lender = Address(lent.remote_host, lent.remote_port, lent.remote_engine_id)
        loan = Loan(lent.remote_request_id, lent.remote_prompt_digest, lent.remote_block_ids[0])
        if loan.id in self._returned_at:
            return
        if not request.abort_immediately and not self._is_of(loan, request):
            logger.warning("Request %r is computed here: its loan is of another prompt.", request.request_id)
            return
        claim = _Claim(lender, loan, time.monotonic())
        self._claims[request.request_id] = claim
        self._claims_of_loan[loan.id] += 1
        self._notices.append(claim.notice(RENEW))

    def missing_tokens(self, request: Request, computed_tokens: int) -> int:
        if request.request_id not in self._claims or present(request.sampling_params).skip_reading_prefix_cache:
            return 0
        return request.num_prompt_tokens - computed_tokens

    def pull_for(self, request: Request, pages: list[int], missing_tokens: int) -> Pull | None:
        """The request has got its pages."""
        if not missing_tokens:
            self.give_back([request.request_id])
            return None
        claim = self._claims[request.request_id]
        self._pulling.add(request.request_id)
        first = (request.num_prompt_tokens - missing_tokens) // self._block_size
        return Pull(request.request_id, claim.lender, claim.loan, pages[first : len(claim.loan.pages)])

    def finish(self, request: Request) -> None:
        """A pull that is under way runs to its end."""
        if request.request_id not in self._pulling:
            self.give_back([request.request_id])

    def give_back(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._pulling.discard(request_id)
            if not (claim := self._claims.pop(request_id, None)):
                continue
            self._claims_of_loan[claim.loan.id] -= 1
            if not self._claims_of_loan[claim.loan.id]:
                del self._claims_of_loan[claim.loan.id]
                self._returned_at[claim.loan.id] = time.monotonic()
                self._notices.append(claim.notice(RETURN))

    def take_notices(self) -> list[Notice]:
        now = time.monotonic()
        if now > self._renew_at:
            self._renew_at = now + self._lease_seconds / _RENEWALS_A_LEASE
            self._forget_before(now - _MOST_LEASES * self._lease_seconds)
            self._notices += {claim.notice(RENEW) for claim in self._claims.values()}
        notices = self._notices
        self._notices = []
        return notices

    def _is_of(self, loan: Loan, request: Request) -> bool:
        has_all_pages = len(loan.pages) == cdiv(request.num_prompt_tokens, self._block_size)
        return has_all_pages and loan.prompt_digest == prompt_digest(request)

    def _forget_before(self, oldest: float) -> None:
        old = {request_id for request_id, claim in self._claims.items() if claim.made_at < oldest}
        self.give_back(old - self._pulling)
        self._returned_at = {loan_id: at for loan_id, at in self._returned_at.items() if at > oldest}
