"""Lets a model with state layers use the prefix cache.

vLLM knows only of attention's blocks. So a hit is cut back to the last block for whose end there is a snapshot of the
state, and each step is told which snapshots to load and to save. Steps are not cut any differently for that.
"""

from collections.abc import Sequence
from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.scheduler.rule import Rule
from vllm_gaudi.plugin.scheduler.snapshot_table import SnapshotTable
from vllm_gaudi.step.types import MOST_SAVED, SnapshotUse

# A chat template may drop so many of a prompt's last tokens in the next turn, such as those that open the reasoning.
UNSTEADY_TOKENS = 8


class Snapshots(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return bool(config.model_config.is_hybrid and config.cache_config.enable_prefix_caching)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._table = SnapshotTable(vars(self.kv_cache_config)["snapshot_count"])  # see the patch `snapshot_count`
        self._dropped_blocks = vllm_version.blocks_dropped_from_hits(self.vllm_config)
        self._hash_size = self.kv_cache_manager.block_pool.hash_block_size
        self._whole_hits: dict[BlockHash, int] = {}  # in this step, by each request's last hash: before the cut
        self._ends_to_save: dict[Request, set[int]] = {}
        coordinator = self.kv_cache_manager.coordinator
        self._find_blocks = coordinator.find_longest_cache_hit
        vars(coordinator)["find_longest_cache_hit"] = self._find_hit

    def _find_hit(self, hashes: list[BlockHash], *args: Any, **kwargs: Any) -> tuple[Any, int, int]:
        (blocks,), length, _ = self._find_blocks(hashes, *args, **kwargs)
        if length:
            self._whole_hits[hashes[-1]] = length
        while length and self._hash_before(length, hashes) not in self._table:
            length -= self.block_size
        return (blocks[: length // self.block_size],), length, 0

    def _hash_before(self, position: int, hashes: Sequence[BlockHash]) -> BlockHash:
        return hashes[position // self._hash_size - 1]

    @override
    def _update_after_schedule(self, plan: SchedulerOutput) -> None:
        self._table.begin_step()
        loaded = {}
        for request_id in vllm_version.admitted_ids(plan):
            request = self.requests[request_id]
            self._ends_to_save[request] = self._ends_worth_saving(request)
            if start := request.num_computed_tokens:
                loaded[request_id] = self._table.load(self._hash_before(start, request.block_hashes))
        self._whole_hits.clear()

        uses = {request_id: SnapshotUse(snapshot, {}) for request_id, snapshot in loaded.items()}
        for request in list(self._ends_to_save):
            request_id = request.request_id
            if saved := self._save(request, plan.num_scheduled_tokens.get(request_id, 0)):
                uses[request_id] = SnapshotUse(loaded.get(request_id, 0), saved)
        vars(plan)["snapshots"] = uses  # for the worker's `PlanReader`
        super()._update_after_schedule(plan)

    def _ends_worth_saving(self, request: Request) -> set[int]:
        """They are the last full block of its tokens, and the last that an earlier request has in common with it."""
        hashes = request.block_hashes
        hashed = len(hashes) * self._hash_size  # less than its tokens, if the hashes look ahead for a drafter
        lengths = (hashed, min(hashed, request.num_tokens - UNSTEADY_TOKENS))
        ends = {(length // self.block_size - self._dropped_blocks) * self.block_size for length in lengths}
        ends.add(self._whole_hits.get(hashes[-1], 0) if hashes else 0)
        assert len(ends) <= MOST_SAVED, "the step buffer has no room for more"
        return {end for end in ends if end >= max(1, request.num_computed_tokens)}

    def _save(self, request: Request, scheduled: int) -> dict[int, int]:
        """Gives the snapshots that its chunk saves. One at its very start is the one it has loaded, and is kept."""
        ends = self._ends_to_save[request]
        reached = sorted(end for end in ends if scheduled and end <= request.num_computed_tokens + scheduled)
        ends.difference_update(reached)
        if not ends:
            del self._ends_to_save[request]
        snapshots = {end: self._table.save(self._hash_before(end, request.block_hashes)) for end in reached}
        return {end: snapshot for end, snapshot in snapshots.items() if snapshot}

    @override
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._ends_to_save.pop(request, None)
        return super()._free_request(request, *args, **kwargs)

    @override
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        is_reset = super().reset_prefix_cache(*args, **kwargs)
        if is_reset:
            self._table.clear()
        return is_reset
