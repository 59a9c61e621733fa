"""What passes between the stages of a pipeline: each step's states go forwards, and its tokens back to the first."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed
from torch import Tensor

from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.types import Batch


class _Awaited(NamedTuple):
    work: Any
    request_ids: set[str]


class Link:
    """Only real tokens travel, so each stage pads and warms up by itself."""

    def __init__(self, group: Any, ranks: Sequence[int], stage: int) -> None:
        """`ranks` are those of the stages, in order."""
        self.is_first = stage == 0
        self.is_last = stage == len(ranks) - 1
        self._group = group
        self._ranks = ranks
        self._stage = stage
        self._awaited: deque[_Awaited] = deque()

    def await_tokens(self, batch: Batch) -> None:
        """Only those that the step reads. Other requests' steps may still be on their way through the later stages."""
        needed = {request.id for request in batch.sampling}
        while len(self._awaited) > len(self._ranks) or any(each.request_ids & needed for each in self._awaited):
            self._awaited.popleft().work.wait()

    def receive_states(self, batch: Batch, into: Sequence[Tensor]) -> None:
        for states in () if self.is_first or batch.stays_in_stage else into:
            torch.distributed.recv(states[: batch.num_tokens], self._ranks[self._stage - 1], self._group)

    def send_states(self, batch: Batch, made: Sequence[Tensor]) -> None:
        for states in () if self.is_last or batch.stays_in_stage else made:
            torch.distributed.send(states[: batch.num_tokens].contiguous(), self._ranks[self._stage + 1], self._group)

    def return_tokens(self, batch: Batch, last_tokens: LastTokens) -> None:
        """The whole table, over the first stage's. A token that a step is reading is the same in every later table."""
        if batch.stays_in_stage or not batch.sampling:
            return
        if self.is_last:
            torch.distributed.send(last_tokens.table, self._ranks[0], self._group)
        elif self.is_first:
            work = torch.distributed.irecv(last_tokens.table, self._ranks[-1], self._group)
            self._awaited.append(_Awaited(work, {request.id for request in batch.sampling}))
