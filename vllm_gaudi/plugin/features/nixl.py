"""Does the worker's share of vLLM's NixlConnector; `plugin.scheduler.nixl` has the scheduler's.

vLLM's own worker for it waits for each copy within the step, and cannot tell whose blocks it has read.
"""

from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import torch
import zmq
import zmq.asyncio
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG, NixlHandshakePayload
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import NixlKVConnectorStats
from vllm.utils.network_utils import make_zmq_path
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput

from vllm_gaudi.features.transfer.host_tier import HostTier
from vllm_gaudi.features.transfer.remote.borrower import Borrower
from vllm_gaudi.features.transfer.remote.lender import Lender
from vllm_gaudi.features.transfer.remote.messages import Address, Copy, Loan, Notice, Offer, Pull, TransferError
from vllm_gaudi.features.transfer.remote.page_layout import layout_of
from vllm_gaudi.features.transfer.remote.peers import Peers, Reader
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.features.connector import Connector, Handshakes
from vllm_gaudi.plugin.platform.connectors import NIXL, connector_of, lease_seconds
from vllm_gaudi.step.buckets import cdiv

PROTOCOL = "vllm_gaudi 1"  # to be raised with any change of an offer, a ticket or a notice
_MOST_OFFER_BYTES = 16 << 20
_STEPS_IN_FLIGHT = 2


@dataclass
class Errands(KVConnectorMetadata):
    """They come with each step."""

    copies: list[Copy] = field(default_factory=list)
    leases: dict[str, Loan] = field(default_factory=dict)  # by request
    pulls: list[Pull] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


class Nixl(Connector):
    name = NIXL
    takes_from_outside = True
    advice = 'That is the size of the KV cache, so lower it. A decode server with "kv_role": "kv_consumer" needs none'
    lender: Lender | None = None
    borrower: Borrower | None = None

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return connector_of(config) == NIXL

    def host_pages(self, cache_config: KVCacheConfig) -> int:
        return cache_config.num_blocks if present(self.setup.config.kv_transfer_config).is_kv_producer else 0

    def open(self, cache_config: KVCacheConfig) -> None:
        config = self.setup.config
        transfer = present(config.kv_transfer_config)
        lease = lease_seconds(transfer)
        self._rank = get_tensor_model_parallel_rank()
        self._copies: list[Copy] = []
        ranks = config.parallel_config.tensor_parallel_size
        layout = layout_of(self.cache, self.mover.strips)
        facts = _facts(config)
        if transfer.is_kv_producer:
            limits = self.cache.buckets.limits
            pages_a_step = cdiv(config.scheduler_config.max_num_batched_tokens, limits.block_size)
            self.lender = Lender(HostTier(self.mover, cache_config.num_blocks, _STEPS_IN_FLIGHT * pages_a_step), lease)
            self._offer = self.lender.offer(ranks, facts, layout)
        if transfer.is_kv_consumer:
            if not transfer.get_from_extra_config("enforce_handshake_compat", True):
                facts = {name: value for name, value in facts.items() if name not in ("model", "revision")}
            reader = Reader(self._rank, ranks, facts, layout, self.mover.most_pages, patience=lease / 3)
            self.borrower = Borrower(self.mover, Peers(reader, _ask_offer), reader.patience)

    def handshakes(self) -> Handshakes | None:
        if not self.lender:
            return None
        return {(0, self._rank): NixlHandshakePayload(PROTOCOL, msgspec.msgpack.encode(self._offer))}

    def before_step(self, scheduled: SchedulerOutput) -> None:
        errands = cast(Errands, scheduled.kv_connector_metadata)
        if self.lender:
            self._copies += errands.copies
            for request_id, loan in errands.leases.items():
                self.lender.lease(request_id, loan)
        if self.borrower:
            for pull in errands.pulls:
                self.borrower.pull(pull)
            if self._rank == 0:
                self.borrower.send(errands.notices)

    @torch.inference_mode()
    def after_step(self, is_idle: bool) -> KVConnectorOutput | None:
        stats = NixlKVConnectorStats()
        news = KVConnectorOutput()
        if self.lender:
            news.finished_sending = self._advance_loans(self.lender, is_idle, stats)
        if self.borrower:
            outcomes = self.borrower.advance(is_idle)
            news.finished_recving = {outcome.pull.request_id for outcome in outcomes}
            for outcome in outcomes:
                for read in outcome.reads:
                    stats.record_transfer(cast(Any, read))
                if outcome.has_failed:
                    stats.record_failed_transfer()
                    news.invalid_block_ids.update(outcome.pull.pages)
        news.kv_connector_stats = None if stats.is_empty() else stats
        return None if news.is_empty() else news

    def _advance_loans(self, lender: Lender, is_idle: bool, stats: NixlKVConnectorStats) -> set[str]:
        for copy in self._copies:
            lender.copy(copy)
        self._copies.clear()
        ended = lender.advance(is_idle)
        for loan in ended:
            if not loan.was_returned and self._rank == 0:
                stats.record_kv_expired_req()
                logger.warning("No decode server has returned the blocks of request %r in time.", loan.request_id)
        return {loan.request_id for loan in ended}


def read_offer(payload: NixlHandshakePayload) -> Offer:
    if payload.compatibility_hash != PROTOCOL:
        raise TransferError("it does not run this version of vllm_gaudi")
    return msgspec.msgpack.decode(payload.agent_metadata_bytes, type=Offer)


async def _ask_offer(lender: Address, rank: int) -> Offer:
    """vLLM's listener answers, in the lender's scheduler."""
    with zmq.asyncio.Context.instance().socket(zmq.REQ) as socket:
        socket.linger = 0
        socket.ipv6 = ":" in lender.host
        socket.maxmsgsize = _MOST_OFFER_BYTES
        socket.connect(make_zmq_path("tcp", lender.host, lender.port))
        await socket.send(msgspec.msgpack.encode((GET_META_MSG, 0, rank)))
        answer, *_ = await socket.recv_multipart()
    return read_offer(msgspec.msgpack.decode(answer, type=NixlHandshakePayload))


def _facts(config: VllmConfig) -> dict[str, str]:
    """Gives what decides a block's contents, beside the prompt and what the layout tells."""
    model = config.model_config
    return {
        "model": model.model,
        "revision": model.revision or "main",
        "--block-size": str(config.cache_config.block_size),
        "rope_parameters": str(getattr(model.hf_text_config, "rope_parameters", None)),
    }
