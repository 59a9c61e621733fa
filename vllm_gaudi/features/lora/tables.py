"""Adapts the embeddings and the output head, by a low-rank term or by a whole table for each slot.

Both run outside the model's step, so they find their tokens' slots in tensors of fixed size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.lora.linear import LowRank
from vllm_gaudi.sampling.sampler import LogitsAt

_NO_SLOT = -1


class TableSlots:
    """Holds the slot of each of a step's tokens, and of each that the head is working on. All of it is traced."""

    def __init__(self, most_tokens: int, compiler: Compiler) -> None:
        self.of_tokens = torch.zeros(most_tokens, 1, dtype=torch.int32, device=compiler.device.type)
        self.of_picks = torch.zeros_like(self.of_tokens)

    def noting_picks(self, logits_at: LogitsAt) -> LogitsAt:
        def note_and_score(states: Tensor, token_indexes: Tensor) -> Tensor:
            places = torch.ones_like(token_indexes, dtype=torch.int32).cumsum(0) - 1
            self.of_picks.index_copy_(0, places.long(), self.of_tokens.index_select(0, token_indexes))
            return logits_at(states, token_indexes)

        return note_and_score


class WholeTables:
    """Holds this rank's rows of a table for each slot."""

    def __init__(self, like: Tensor, slots: int) -> None:
        self._tables = [torch.zeros_like(like) for _ in range(slots)]
        self._owners = [torch.full((1,), _NO_SLOT, dtype=torch.int32, device=like.device) for _ in range(slots)]

    def fill(self, slot: int, rows: Tensor | None) -> None:
        self._owners[slot - 1].copy_(torch.tensor([_NO_SLOT if rows is None else slot], dtype=torch.int32))
        if rows is not None:
            table = self._tables[slot - 1]
            table.copy_(F.pad(rows, (0, 0, 0, len(table) - len(rows))))

    # What follows is traced.

    def embed(self, ids: Tensor, slots: Tensor, of_base: Tensor) -> Tensor:
        for table, owner in zip(self._tables, self._owners, strict=True):
            of_base = torch.where(slots == owner, table.index_select(0, ids), of_base)
        return of_base

    def score(self, states: Tensor, slots: Tensor, of_base: Tensor, bias: Tensor | None) -> Tensor:
        for table, owner in zip(self._tables, self._owners, strict=True):
            of_base = torch.where(slots == owner, F.linear(states, table, bias), of_base)
        return of_base


class EmbeddingLowRank(LowRank):
    def of_ids(self, ids: Tensor, slots: Tensor) -> Tensor:
        """Gives the term for inputs that are all zeros but for a one at each id. It is traced."""
        return torch.where(slots == self._owners, self._a.index_select(1, ids).T, 0) @ self._bs[0]
