"""A lender and a borrower in one process, with the real NIXL between them, on loopback."""

import time

import pytest
import torch

from tests.features.transfer.test_host_tier import pages_of, scramble, small_pieces  # noqa: F401
from tests.support.toy import toy_runner
from vllm_gaudi.features.transfer.host_tier import HostTier
from vllm_gaudi.features.transfer.mover import BlockMover
from vllm_gaudi.features.transfer.remote.borrower import Borrower
from vllm_gaudi.features.transfer.remote.lender import Lender
from vllm_gaudi.features.transfer.remote.messages import RENEW, RETURN, Address, Copy, Loan, Notice, Pull
from vllm_gaudi.features.transfer.remote.page_layout import layout_of
from vllm_gaudi.features.transfer.remote.peers import Peers, Reader
from vllm_gaudi.ops.bounds import BOUND

LOAN = Loan("loan", "digest", list(range(30, 0, -1)))
TARGETS = list(range(3, 31))


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


class Pair:
    def __init__(self, device, lease=600, patience=20):
        theirs, ours = toy_runner(device), toy_runner(device)
        self.theirs, self.ours = theirs.cache, ours.cache
        scramble(self.theirs)
        self.mirror = HostTier(BlockMover(self.theirs, theirs.compiler), self.theirs.pages)
        self.lender = Lender(self.mirror, lease)
        mover = BlockMover(self.ours, ours.compiler, from_outside=True)
        layout = layout_of(self.ours, mover.strips)
        offer = self.lender.offer(1, {}, layout)
        self.address = Address("127.0.0.1", 1, offer.server_id)

        async def ask_offer(address, rank):
            return offer

        reader = Reader(0, 1, {}, layout, mover.most_pages, patience)
        self.borrower = Borrower(mover, Peers(reader, ask_offer), patience)
        self.lender.copy(Copy(LOAN.pages, LOAN))

    def pull(self, loan=LOAN):
        self.borrower.pull(Pull("request", self.address, loan, TARGETS))

    def tell(self, kind):
        self.borrower.send([Notice(self.address, kind + LOAN.id.encode())])

    def has_failed(self):
        (outcome,) = poll(self.borrower.advance)
        return outcome.has_failed


def poll(advance):
    for _ in range(30_000):
        if found := advance(is_idle=True):
            return found
        time.sleep(0.001)
    pytest.fail("gave up waiting")


def test_a_pull_that_comes_before_the_copy_waits_for_it(device):
    pair = Pair(device)
    pair.pull()
    for _ in range(100):
        time.sleep(0.005)
        assert not pair.borrower.advance(is_idle=True)
    pair.mirror.finish_all()
    assert not pair.has_failed()
    for found, source in zip(pages_of(pair.ours), pages_of(pair.theirs), strict=True):
        assert torch.equal(found[TARGETS], source[LOAN.pages[2:]])
        assert not found[[1, 2, 31]].any()


def test_what_is_not_finite_or_huge_is_bounded(device):
    pair = Pair(device)
    for tensor, value in zip(pair.theirs.pool, (torch.nan, torch.inf, -1e38), strict=False):
        tensor.fill_(value)
    pair.mirror.finish_all()
    pair.pull()
    assert not pair.has_failed()
    assert all((tensor.abs() <= BOUND).all() for tensor in pages_of(pair.ours))


@pytest.mark.parametrize(
    "forged",
    [{"prompt_digest": "another"}, {"id": "another"}, {"pages": [31, *LOAN.pages[1:]]}, {"pages": [10**6] * 30}],
)
def test_nothing_is_read_for_another_prompt_or_other_pages(device, forged):
    pair = Pair(device, patience=0.5)
    pair.mirror.finish_all()
    pair.pull(LOAN._replace(**forged))
    assert pair.has_failed()
    assert not any(tensor.any() for tensor in pages_of(pair.ours))


def test_a_loan_that_ends_while_it_is_read_fails_the_pull(device):
    pair = Pair(device, lease=0)
    pair.mirror.finish_all()
    pair.pull()
    poll(lambda is_idle: len(pair.borrower._arrived) == 4)  # and the next piece waits for room
    pair.lender.lease("request", LOAN)
    assert poll(pair.lender.advance) == [("request", False)]
    assert pair.has_failed()


def test_a_return_counts_before_the_lease_and_only_after_the_copy(device, monkeypatch):
    pair = Pair(device)
    with monkeypatch.context() as stalled:
        stalled.setattr(pair.mirror, "advance", lambda is_idle: None)
        pair.tell(RETURN)
        poll(lambda is_idle: pair.lender.advance(is_idle) or pair.lender._returned_at)
        pair.lender.lease("request", LOAN)
        assert pair.lender.advance(is_idle=True) == []
    assert poll(pair.lender.advance) == [("request", True)]
    pair.pull()
    assert pair.has_failed()


def test_a_renewal_moves_the_end_of_the_lease(device):
    pair = Pair(device)
    pair.lender.lease("request", LOAN)
    lease = pair.lender._leases[LOAN.id]
    first_end = lease.ends_at
    pair.tell(RENEW)
    poll(lambda is_idle: pair.lender.advance(is_idle) or lease.ends_at > first_end)
    assert pair.lender.advance(is_idle=True) == []
