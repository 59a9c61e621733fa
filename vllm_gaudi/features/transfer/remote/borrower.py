"""Brings the pages of prompts to a decode server. A thread reads them, and each step puts in what has arrived."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Coroutine
from typing import NamedTuple

from vllm_gaudi.features.transfer.mover import BlockMover, Contents
from vllm_gaudi.features.transfer.remote.messages import Loan, Notice, Pull, TransferError, withdrawn
from vllm_gaudi.features.transfer.remote.peer import POLL_SECONDS, Peer
from vllm_gaudi.features.transfer.remote.peers import Peers
from vllm_gaudi.log import logger

PIECES_A_STEP = 4  # at most; each holds device memory until it has been put in


class Outcome(NamedTuple):
    pull: Pull
    has_failed: bool
    reads: list[object]  # NIXL's figures


class _Piece(NamedTuple):
    pages: list[int]
    contents: Contents


class Borrower:
    def __init__(self, mover: BlockMover, peers: Peers, patience: float) -> None:
        self._mover = mover
        self._peers = peers
        self._patience = patience
        self._arrived: deque[_Piece | Outcome] = deque()  # an outcome follows its pieces
        self._room = asyncio.Semaphore(PIECES_A_STEP)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="borrower", daemon=True).start()

    def pull(self, pull: Pull) -> None:
        self._begin(self._pull(pull))

    def send(self, notices: list[Notice]) -> None:
        for notice in notices:
            self._begin(self._send(notice))

    def advance(self, is_idle: bool) -> list[Outcome]:
        """A pull has finished once its pieces are launched, since any step that reads them is launched later."""
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        pieces = [each for each in arrived if isinstance(each, _Piece)]
        for piece in pieces:
            self._mover.put(*piece)
            self._loop.call_soon_threadsafe(self._room.release)
        if pieces and is_idle:
            self._mover.device.synchronize()  # or uploads could pile up on the device
        return [each for each in arrived if isinstance(each, Outcome)]

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _send(self, notice: Notice) -> None:
        """One that gets lost costs nothing but time: the loan ends, and any pull of it says why it fails."""
        async with self._peers.use(notice.lender) as peer:
            peer.tell_all_ranks(notice.message)

    async def _pull(self, pull: Pull) -> None:
        reads: list[object] = []
        has_failed = False
        try:
            async with self._peers.use(pull.lender) as peer:
                await self._await_ticket(peer, pull.loan)
                await self._read_pieces(peer, pull, reads)
                if await peer.tickets_at(pull.loan.pages[-1]) != {pull.loan.ticket()}:
                    raise TransferError("it took the blocks back while they were read")
        except Exception as error:
            has_failed = True
            cause = error if isinstance(error, TransferError) else repr(error)
            lender = f"{pull.lender.host}:{pull.lender.port}"
            logger.error("Request %r gets no blocks from the prefill server %s: %s.", pull.request_id, lender, cause)
        self._arrived.append(Outcome(pull, has_failed, reads))

    async def _await_ticket(self, peer: Peer, loan: Loan) -> None:
        if max(loan.pages) >= peer.pages:
            raise TransferError("it has no such blocks")
        ticket = loan.ticket()
        deadline = time.monotonic() + self._patience
        pause = POLL_SECONDS
        while (shown := await peer.tickets_at(loan.pages[-1])) != {ticket}:
            if withdrawn(ticket) in shown or time.monotonic() > deadline:
                raise TransferError("it does not hold this prompt, or has held it for all of kv_lease_duration")
            await asyncio.sleep(pause)
            pause = min(2 * pause, 20 * POLL_SECONDS)

    async def _read_pieces(self, peer: Peer, pull: Pull, reads: list[object]) -> None:
        theirs = pull.loan.pages[-len(pull.pages) :]
        async with peer.buffers_in_use:
            for first in range(0, len(theirs), self._mover.most_pages):
                share = slice(first, first + self._mover.most_pages)
                ours = pull.pages[share]
                await peer.read_pages(theirs[share], reads.append)
                contents = self._mover.padded(peer.buffers, range(len(ours)))
                await self._room.acquire()
                self._arrived.append(_Piece(ours, contents))
