"""Reads the memory of one prefill server, for one rank of a decode server."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vllm_gaudi.features.transfer.remote.agent import HOST_MEMORY, Agent, register
from vllm_gaudi.features.transfer.remote.messages import TICKET_BYTES, Offer, TransferError
from vllm_gaudi.features.transfer.remote.page_layout import Run

POLL_SECONDS = 0.001
Ranges = np.ndarray  # uint64 [ranges, 3]: our address, their address, the length


class Peer:
    """A read cannot be called back, and may land long after it was given up. So each peer has buffers of its own."""

    def __init__(
        self, agent: Agent, offers: Sequence[Offer], runs: Sequence[Run], buffers: list[np.ndarray], patience: float
    ) -> None:
        """There is a buffer for each strip, with the rows of a piece."""
        self.buffers = buffers
        self.buffers_in_use = asyncio.Lock()
        self.pages = offers[0].pages
        self.is_lost = False
        self._agent = agent
        self._offers = offers
        self._runs = runs
        self._patience = patience
        self._read_ranks = sorted({run.their_rank for run in runs})
        self._tickets = np.zeros((len(offers), TICKET_BYTES), np.uint8)
        self._one_read = asyncio.Lock()
        self._under_way: list[Any] = []
        self._names = [agent.add_remote_agent(offer.agent).decode() for offer in offers]
        self._registered = register(agent, [*buffers, self._tickets])

    async def tickets_at(self, page: int) -> set[bytes]:
        """Gives those of the ranks that this one reads."""
        reads = {}
        for rank in self._read_ranks:
            theirs = self._offers[rank].tickets_address + page * TICKET_BYTES
            reads[rank] = np.array([[self._tickets[rank].ctypes.data, theirs, TICKET_BYTES]], np.uint64)
        async with self._one_read:
            await self._read(reads, lambda _: None)
            return {self._tickets[rank].tobytes() for rank in self._read_ranks}

    async def read_pages(self, pages: Sequence[int], note: Callable[[object], None]) -> None:
        """Fills the first rows of the buffers. `note` gets NIXL's figures for each read."""
        reads = {
            rank: np.concatenate([self._ranges(run, pages) for run in self._runs if run.their_rank == rank])
            for rank in self._read_ranks
        }
        async with self._one_read:
            await self._read(reads, note)

    def tell_all_ranks(self, message: bytes) -> None:
        for name in self._names:
            self._guarded(self._agent.send_notif, name, message)

    def has_reads_under_way(self) -> bool:
        self._under_way = [read for read in self._under_way if self._is_under_way(read)]
        return bool(self._under_way)

    def close(self) -> None:
        self._agent.deregister_memory(self._registered)
        for name in self._names:
            if self._agent.check_remote_metadata(name):  # NIXL itself forgets an agent that has hung up
                self._agent.remove_remote_agent(name)

    def _ranges(self, run: Run, pages: Sequence[int]) -> Ranges:
        offer = self._offers[run.their_rank]
        buffer = self.buffers[run.our_strip]
        ranges = np.empty((len(pages), 3), np.uint64)
        ranges[:, 0] = np.arange(len(pages)) * buffer.shape[1] + (buffer.ctypes.data + run.our_offset)
        their_start = offer.strip_addresses[run.their_strip] + run.their_offset
        ranges[:, 1] = np.array(pages) * offer.layout.widths[run.their_strip] + their_start
        ranges[:, 2] = run.length
        return ranges

    async def _read(self, reads: dict[int, Ranges], note: Callable[[object], None]) -> None:
        if self.has_reads_under_way():
            raise TransferError("it has not answered an earlier read")
        for rank, ranges in reads.items():
            self._guarded(self._start, self._names[rank], ranges)
        started = list(self._under_way)
        deadline = time.monotonic() + self._patience
        while self.has_reads_under_way():
            if time.monotonic() > deadline:
                raise TransferError(f"it has not answered a read in {self._patience:g} seconds")
            await asyncio.sleep(POLL_SECONDS)
        if self.is_lost:
            raise TransferError("the connection was lost")
        for read in started:
            note(self._agent.get_xfer_telemetry(read))

    def _start(self, name: str, ranges: Ranges) -> None:
        device = np.zeros(len(ranges), np.uint64)
        ours = self._agent.get_xfer_descs(np.column_stack((ranges[:, 0], ranges[:, 2], device)), HOST_MEMORY)
        theirs = self._agent.get_xfer_descs(np.column_stack((ranges[:, 1], ranges[:, 2], device)), HOST_MEMORY)
        read = self._agent.initialize_xfer("READ", ours, theirs, name)
        self._agent.transfer(read)
        self._under_way.append(read)

    def _is_under_way(self, read: object) -> bool:
        state = self._guarded(self._agent.check_xfer_state, read)
        self.is_lost |= state == "ERR"
        return state == "PROC"

    def _guarded(self, call: Callable[..., Any], *arguments: object) -> Any:
        try:
            return call(*arguments)
        except Exception:  # NIXL's errors have no other base, and it logs each
            self.is_lost = True
            return None
