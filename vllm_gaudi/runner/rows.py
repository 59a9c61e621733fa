"""Says which request has which row. A request keeps its row from admission to release."""

from collections.abc import Sequence

import numpy as np

from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Request


class Rows:
    """Tells every part when a row changes hands."""

    def __init__(self, count: int, parts: Sequence[Part]) -> None:
        self.by_request_id: dict[str, int] = {}
        self.requests: dict[int, Request] = {}
        self.admitted_length = np.zeros(count, np.int64)  # the tokens that the host was given
        self.last_token_position = np.full(count, -1)  # of the device's, or a bound for it; -1 before any sample
        self._free = list(reversed(range(count)))
        self._parts = parts

    def admit(self, request: Request) -> None:
        self.release(request.id)  # one that is admitted again starts afresh
        assert self._free, "more requests than rows"
        row = self._free.pop()
        self.by_request_id[request.id] = row
        self.requests[row] = request
        self.admitted_length[row] = len(request.token_ids)
        for part in self._parts:
            part.admit(row, request)

    def release(self, request_id: str) -> None:
        row = self.by_request_id.pop(request_id, None)
        if row is None:  # a request can be cancelled before it ever ran
            return
        for part in self._parts:
            part.release(row)
        del self.requests[row]
        self.last_token_position[row] = -1
        self._free.append(row)
