"""Lets a server with a KV connector forget all blocks, as a pause, sleep and a reload need.

In both versions that fails while a step is in flight, or a request that is not running holds blocks.
"""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_gaudi.plugin.platform.connectors import NIXL, OFFLOADING, connector_of
from vllm_gaudi.plugin.scheduler.rule import Rule


class _WithConnector(Rule):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.defer_block_free = False  # a load cannot overtake a step here

    def _drop_loaded_blocks(self) -> None:
        for request in self.requests.values():
            if request.status == RequestStatus.RUNNING:
                continue
            self.kv_cache_manager.free(request)
            self._inflight_prefills.discard(request)
            request.num_computed_tokens = 0
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self.failed_recving_kv_req_ids.add(request.request_id)


class Offloading(_WithConnector):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return connector_of(config) == OFFLOADING

    @override
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """The connector's reset has the workers finish all loads before the next step, so their blocks can go now."""
        if reset_running_requests and reset_connector:
            self._drop_loaded_blocks()
        return super().reset_prefix_cache(reset_running_requests, reset_connector)


class Loans(_WithConnector):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return connector_of(config) == NIXL

    @override
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Blocks that travel between servers cannot go. A pause waits until there are none."""
        if self._waits_for_a_peer():
            return False
        if reset_running_requests:
            self._drop_loaded_blocks()
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    @override
    def update_from_output(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        """A server whose cache is all on loan runs only empty steps, and has not stalled."""
        if not plan.total_num_scheduled_tokens and self._waits_for_a_peer():
            self.finished_steps += 1
        return super().update_from_output(plan, output)

    def _waits_for_a_peer(self) -> bool:
        return any(request.is_finished() or self._is_loading(request) for request in self.requests.values())

    def _is_loading(self, request: Request) -> bool:
        has_arrived = request.request_id in self.finished_recving_kv_req_ids
        return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS and not has_arrived
