"""Lets a server with a KV connector forget all blocks at any time, as sleep and a reload need.

In both versions that fails while a step is in flight, or a request is getting its prefix from the host.
"""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.request import Request, RequestStatus

from vllm_gaudi.plugin.features.offload import Offload
from vllm_gaudi.plugin.scheduler.rule import Rule


class LoadsInOrder(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.kv_transfer_config is not None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.defer_block_free = False  # a load cannot overtake a step here


class Offloading(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return Offload.is_on(config)

    @override
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """The connector's reset has the workers finish all loads before the next step, so their blocks can go now."""
        if reset_running_requests and reset_connector:
            for request in self.requests.values():
                if request.status != RequestStatus.RUNNING:
                    self._drop_loaded_blocks(request)
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    def _drop_loaded_blocks(self, request: Request) -> None:
        self.kv_cache_manager.free(request)
        self._inflight_prefills.discard(request)
        request.num_computed_tokens = 0
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self.failed_recving_kv_req_ids.add(request.request_id)
