"""Keeps a decode server's connections: it makes one when a request first names a server, and drops unused ones."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_gaudi.features.transfer.remote.agent import open_agent
from vllm_gaudi.features.transfer.remote.messages import Address, Offer, TransferError
from vllm_gaudi.features.transfer.remote.page_layout import PageLayout, runs_to_read
from vllm_gaudi.features.transfer.remote.peer import Peer

MOST_PEERS = 256
_UNUSED_SECONDS = 600
AskOffer = Callable[[Address, int], Awaitable[Offer]]  # of that rank


class Reader(NamedTuple):
    """It describes this rank."""

    rank: int
    ranks: int
    facts: dict[str, str]
    layout: PageLayout
    piece_pages: int
    patience: float  # the seconds in which a server must answer


@dataclass
class _Connection:
    made: "asyncio.Task[Peer]"
    users: int = 0
    used_at: float = 0.0


class Peers:
    def __init__(self, reader: Reader, ask_offer: AskOffer) -> None:
        self._reader = reader
        self._ask_offer = ask_offer
        self._agent = open_agent()
        self._connections: dict[Address, _Connection] = {}

    @contextlib.asynccontextmanager
    async def use(self, address: Address) -> AsyncIterator[Peer]:
        self._drop_unused()
        if address not in self._connections:
            if len(self._connections) >= MOST_PEERS:
                raise TransferError(f"this server is connected to {MOST_PEERS} others already")
            self._connections[address] = _Connection(asyncio.create_task(self._connect(address)))
        connection = self._connections[address]
        connection.users += 1
        try:
            yield await connection.made
        finally:
            connection.users -= 1
            connection.used_at = time.monotonic()

    def _drop_unused(self) -> None:
        for address, connection in list(self._connections.items()):
            if connection.users:
                continue
            if connection.made.exception() is None:
                peer = connection.made.result()
                is_wanted = not peer.is_lost and time.monotonic() < connection.used_at + _UNUSED_SECONDS
                if is_wanted or peer.has_reads_under_way():
                    continue
                peer.close()
            del self._connections[address]

    async def _connect(self, address: Address) -> Peer:
        reader = self._reader
        try:
            offers = await asyncio.wait_for(self._offers_of(address), reader.patience)
        except asyncio.TimeoutError:
            raise TransferError(f"it has not answered in {reader.patience:g} seconds") from None
        for name, ours in reader.facts.items():
            if (theirs := offers[0].facts.get(name)) != ours:
                raise TransferError(f"its {name} is {theirs!r}, and ours {ours!r}")
        try:
            runs = runs_to_read(reader.layout, reader.rank, reader.ranks, [offer.layout for offer in offers])
        except ValueError as difference:
            raise TransferError(str(difference)) from None
        buffers = [np.empty((reader.piece_pages, width), np.uint8) for width in reader.layout.widths]
        return Peer(self._agent, offers, runs, buffers, reader.patience)

    async def _offers_of(self, address: Address) -> list[Offer]:
        """The number of ranks is not taken from the request: asking for one too many ends vLLM's listener."""
        first = await self._ask_offer(address, 0)
        if first.server_id != address.server_id:
            raise TransferError("another server has that address now")
        return [first, *[await self._ask_offer(address, rank) for rank in range(1, first.ranks)]]
