"""Mirrors the pages of prompts on a prefill server's host, and says when the scheduler may have them back."""

import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from vllm_gaudi.features.transfer.host_tier import HostTier, Job
from vllm_gaudi.features.transfer.remote.agent import open_agent, register
from vllm_gaudi.features.transfer.remote.messages import RENEW, RETURN, TICKET_BYTES, Copy, Loan, Offer, withdrawn
from vllm_gaudi.features.transfer.remote.page_layout import PageLayout


@dataclass
class _Lease:
    request_id: str
    loan: Loan
    ends_at: float


class Ended(NamedTuple):
    request_id: str
    was_returned: bool


class Lender:
    """A page has the same id in the mirror as in the cache.

    A copy never harms a loan, even if it comes late: a page that is on loan does not change in the cache either.
    """

    def __init__(self, mirror: HostTier, lease_seconds: float) -> None:
        self._mirror = mirror
        self._lease_seconds = lease_seconds
        self._tickets = np.zeros((len(mirror.pool[0]), TICKET_BYTES), np.uint8)
        self._agent = open_agent()
        register(self._agent, [*mirror.pool, self._tickets])
        self._copying: set[str] = set()  # loans
        self._leases: dict[str, _Lease] = {}
        self._returned_at: dict[str, float] = {}  # a return can overtake the scheduler's word of the lease

    def offer(self, ranks: int, facts: dict[str, str], layout: PageLayout) -> Offer:
        return Offer(
            server_id=self._agent.name,
            ranks=ranks,
            facts=facts,
            layout=layout,
            pages=len(self._tickets),
            strip_addresses=[strip.ctypes.data for strip in self._mirror.pool],
            tickets_address=self._tickets.ctypes.data,
            agent=self._agent.get_agent_metadata(),
        )

    def copy(self, copy: Copy) -> None:
        """Whatever writes its pages has been launched."""
        job = Job(0, copy.pages, copy.pages)
        if copy.completes:
            self._copying.add(copy.completes.id)
            job.when_stored = partial(self._show_ticket, copy.completes)
        self._mirror.store(job)

    def lease(self, request_id: str, loan: Loan) -> None:
        """The request has finished, and its pages are kept for the loan."""
        self._leases[loan.id] = _Lease(request_id, loan, time.monotonic() + self._lease_seconds)

    def advance(self, is_idle: bool) -> list[Ended]:
        self._mirror.advance(is_idle)
        self._mirror.take_finished()
        now = time.monotonic()
        self._read_notices(now)
        ended = []
        for loan_id, lease in list(self._leases.items()):
            was_returned = loan_id in self._returned_at
            if (was_returned or now > lease.ends_at) and loan_id not in self._copying:
                self._write_ticket(lease.loan, withdrawn(lease.loan.ticket()))
                self._returned_at.pop(loan_id, None)
                del self._leases[loan_id]
                ended.append(Ended(lease.request_id, was_returned))
        return ended

    def _read_notices(self, now: float) -> None:
        oldest = now - self._lease_seconds
        self._returned_at = {loan_id: at for loan_id, at in self._returned_at.items() if at > oldest}
        for notices in self._agent.get_new_notifs().values():
            for notice in notices:
                loan_id = notice.partition(b" ")[2].decode(errors="replace")
                if notice.startswith(RETURN):
                    self._returned_at[loan_id] = now
                elif notice.startswith(RENEW) and loan_id in self._leases:
                    self._leases[loan_id].ends_at = now + self._lease_seconds

    def _show_ticket(self, loan: Loan) -> None:
        self._write_ticket(loan, loan.ticket())
        self._copying.remove(loan.id)

    def _write_ticket(self, loan: Loan, ticket: bytes) -> None:
        """No other loan ends in the same page, since a prompt's last page is never a hit of the prefix cache."""
        self._tickets[loan.pages[-1]] = np.frombuffer(ticket, np.uint8)
