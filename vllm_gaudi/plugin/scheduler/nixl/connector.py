"""Puts our loans behind vLLM's NixlConnector, whose parameters, side channel and metrics stay as they are."""

import socket
from typing import Any, cast

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import nixl
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlHandshakePayload
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.features.connector import Handshakes
from vllm_gaudi.plugin.features.nixl import Errands, read_offer
from vllm_gaudi.plugin.platform.connectors import lease_seconds
from vllm_gaudi.plugin.scheduler.nixl.borrowing import Borrowing
from vllm_gaudi.plugin.scheduler.nixl.lending import Lending

_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class NixlConnector(nixl.NixlConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        block_size = vllm_config.cache_config.block_size
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        self._listener = present(self.connector_scheduler)
        self._lending = Lending(block_size)
        self._borrowing = Borrowing(block_size, lease_seconds(self.kv_transfer_config))
        self._errands = Errands()

    @override
    def set_xfer_handshake_metadata_pp_aware(self, metadata: Handshakes) -> None:
        if metadata:
            _require_free(self._listener.side_channel_host, self._listener.side_channel_port)
            self._server_id = read_offer(cast(NixlHandshakePayload, metadata[0, 0])).server_id
            super().set_xfer_handshake_metadata_pp_aware(metadata)

    @override
    def on_new_request(self, request: Request) -> None:
        if _asks(request, "do_remote_prefill"):
            self._borrowing.add(request)

    @override
    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        missing = self._borrowing.missing_tokens(request, num_computed_tokens)
        return missing, missing > 0

    @override
    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if _asks(request, "do_remote_decode"):
            self._lending.admit(request)
        elif _asks(request, "do_remote_prefill"):
            pull = self._borrowing.pull_for(request, blocks.get_block_ids()[0], num_external_tokens)
            self._errands.pulls += [pull] if pull else []

    @override
    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Errands:
        errands = self._errands
        self._errands = Errands()
        errands.copies = self._lending.copies_of(scheduler_output)
        errands.notices = self._borrowing.take_notices()
        return errands

    @override
    def has_pending_push_work(self) -> bool:
        """Asks for a step, though there may be no request, or the engine is pausing."""
        return self._borrowing.needs_steps

    @override
    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._borrowing.give_back(connector_output.finished_recving or ())

    @override
    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Says whether the pages are kept, and what the router shall tell a decode server."""
        self._borrowing.finish(request)
        loan = self._lending.finish(request, block_ids[0])
        if loan is None or request.status not in _ANSWERED:
            return False, None
        self._errands.leases[request.request_id] = loan
        return True, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._server_id,
            "remote_request_id": loan.id,
            "remote_prompt_digest": loan.prompt_digest,
            "remote_block_ids": [loan.pages],
            "remote_num_tokens": request.num_prompt_tokens,
            "remote_host": self._listener.side_channel_host,
            "remote_port": self._listener.side_channel_port,
            "tp_size": self._ranks,
        }


def _asks(request: Request, flag: str) -> bool:
    return bool(request.kv_transfer_params and request.kv_transfer_params.get(flag))


def _require_free(host: str, port: int) -> None:
    """vLLM 0.26.0 would wait for ever for a listener that cannot start."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise StartupError(
            f"NIXL's side channel cannot listen on {host}:{port}: {error.strerror}. VLLM_NIXL_SIDE_CHANNEL_HOST must "
            "be an address of this machine, and each server on it needs its own VLLM_NIXL_SIDE_CHANNEL_PORT."
        ) from None
