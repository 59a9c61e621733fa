"""The host's record of running requests. A request keeps its row from admission to release."""

import numpy as np

from vllm_gaudi.step.buckets import Limits
from vllm_gaudi.step.types import Request, StepPlan


class RequestTable:
    def __init__(self, limits: Limits) -> None:
        self.rows: dict[str, int] = {}
        self.requests: dict[int, Request] = {}
        self.known = np.zeros(limits.max_rows, np.int64)  # tokens that the host was given
        self.needs = np.zeros(limits.max_rows, np.int64)
        self.blocks = np.zeros((limits.max_rows, limits.blocks_per_request), np.int32)
        self._block_counts = [0] * limits.max_rows
        self._free = list(reversed(range(limits.max_rows)))

    def apply(self, plan: StepPlan) -> list[tuple[int, Request]]:
        """Returns the admitted requests with their rows."""
        for name in plan.released:
            self._release(name)
        admitted = [(self._admit(request), request) for request in plan.admitted]
        for name, blocks in plan.new_blocks.items():
            row = self.rows[name]
            space = self.blocks[row, self._block_counts[row] :][: len(blocks)]
            space[:] = blocks[: len(space)]
            self._block_counts[row] += len(space)
        return admitted

    def _release(self, name: str) -> None:
        row = self.rows.pop(name, None)  # a request can be cancelled before it ever ran
        if row is not None:
            del self.requests[row]
            self._free.append(row)

    def _admit(self, request: Request) -> int:
        self._release(request.id)
        row = self.rows[request.id] = self._free.pop()
        self.requests[row] = request
        self.known[row], self.needs[row] = len(request.tokens), request.options.needs
        self._block_counts[row] = 0
        return row
