"""Defines what the schedulers tell their workers, and what two servers tell each other."""

import hashlib
from typing import NamedTuple

from vllm_gaudi.features.transfer.remote.page_layout import PageLayout

TICKET_BYTES = 32
RENEW = b"renew "  # a notice is one of these, and a loan's id
RETURN = b"return "


class TransferError(Exception):
    """A prompt's pages cannot be had. Only that request is affected."""


class Address(NamedTuple):
    host: str
    port: int
    server_id: str  # new at each start


class Offer(NamedTuple):
    """It is what one rank of a lender tells any borrower."""

    server_id: str  # that of rank 0 names the server
    ranks: int
    facts: dict[str, str]  # that both servers must share
    layout: PageLayout
    pages: int
    strip_addresses: list[int]
    tickets_address: int
    agent: bytes  # NIXL's own description of it


class Loan(NamedTuple):
    id: str
    prompt_digest: str
    pages: list[int]  # the lender's, for the whole prompt

    def ticket(self) -> bytes:
        return hashlib.sha256(repr(tuple(self)).encode()).digest()


class Copy(NamedTuple):
    """It is pages that go to the mirror once the step has written them."""

    pages: list[int]
    completes: Loan | None


class Pull(NamedTuple):
    request_id: str
    lender: Address
    loan: Loan
    pages: list[int]  # the borrower's, for as many of the loan's last pages


class Notice(NamedTuple):
    lender: Address
    message: bytes


def withdrawn(ticket: bytes) -> bytes:
    """Gives what stands in a ticket's place after the loan, so that a late borrower need not wait for it."""
    return hashlib.sha256(ticket).digest()
