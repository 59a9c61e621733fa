"""Passes each step's states forwards through the ranks of a pipeline, and its tokens back to the first."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed
from torch import Tensor

from vllm_gaudi.step.part import Part
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.types import Batch


class _Awaited(NamedTuple):
    work: torch.distributed.Work
    table: Tensor
    request_ids: set[str]


class PipelineLink(Part):
    """Only real tokens travel, so each rank pads and warms up by itself."""

    _batch: Batch  # of the running step

    def __init__(
        self,
        group: torch.distributed.ProcessGroup,
        token_group: torch.distributed.ProcessGroup,
        ranks: Sequence[int],
        place: int,
        last_tokens: LastTokens,
    ) -> None:
        """`ranks` are those of the pipeline in order, and `place` is this one's among them.

        A card serves one group's transfers in order. So tokens return in a group of their own, or the wait for them
        would hold back the next step's states.
        """
        self.is_first = place == 0
        self.is_last = place == len(ranks) - 1
        self._group = group
        self._token_group = token_group
        self._ranks = ranks
        self._place = place
        self._last_tokens = last_tokens
        self._awaited: deque[_Awaited] = deque()

    def before_model(self, batch: Batch) -> None:
        """Waits only for the tokens that this step reads. Other requests' steps may still be on the later ranks."""
        self._batch = batch
        needed = {request.id for request in batch.sampling}
        while len(self._awaited) > len(self._ranks) or any(each.request_ids & needed for each in self._awaited):
            self._take_tokens()

    def take_all_tokens(self) -> None:
        while self._awaited:
            self._take_tokens()

    def _take_tokens(self) -> None:
        work, table, _ = self._awaited.popleft()
        work.wait()
        self._last_tokens.table.copy_(table)

    def receive_states(self, into: Sequence[Tensor]) -> None:
        if self.is_first or self._batch.stays_on_rank:
            return
        for states in into:
            torch.distributed.recv(states[: self._batch.num_tokens], self._ranks[self._place - 1], self._group)

    def send_states(self, made: Sequence[Tensor]) -> None:
        if self.is_last or self._batch.stays_on_rank:
            return
        for states in made:
            real = states[: self._batch.num_tokens].contiguous()
            torch.distributed.send(real, self._ranks[self._place + 1], self._group)

    def after_head(self, batch: Batch) -> None:
        """Sends the whole table to the first rank. That receives it in a fresh tensor, for which no graph must wait."""
        if batch.stays_on_rank or not batch.sampling:
            return
        if self.is_last:
            torch.distributed.send(self._last_tokens.table, self._ranks[0], self._token_group)
        elif self.is_first:
            table = torch.empty_like(self._last_tokens.table)
            work = torch.distributed.irecv(table, self._ranks[-1], self._token_group)
            assert work is not None
            self._awaited.append(_Awaited(work, table, {request.id for request in batch.sampling}))
