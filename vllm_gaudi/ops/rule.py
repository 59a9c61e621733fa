"""Defines what a layer's queries may see, and how its scores are shaped."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionRule:
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    chunk: int | None = None  # a query sees only its own aligned run of this many positions
    soft_cap: float | None = None  # scores become soft_cap * tanh(score / soft_cap)
    ahead: int = 0  # a query within an image sees the rest of it, which is at most this many positions
    large_scores: bool = False  # bfloat16 would round their differences away, so they are made in float32

    def visible(self, query_positions: Tensor, key_positions: Tensor, last_visible: Tensor | None = None) -> Tensor:
        """`last_visible` are the last positions that the queries see, where those are not their own."""
        seen = key_positions <= (query_positions if last_visible is None else last_visible)
        if self.window:
            seen = seen & (key_positions > query_positions - self.window)
        if self.chunk:
            seen = seen & (key_positions >= query_positions - query_positions % self.chunk)
        return seen

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        """Gives the float32 scores of [..., queries, head_size] and [..., head_size, keys].

        Only a product of float32 inputs is certain not to be rounded. A card pays for that with a copy of the keys.
        """
        if self.large_scores or query.is_cpu:
            query = query.float()
            keys = keys.float()
        return self.capped((query @ keys).float() * self.scale)

    def capped(self, scores: Tensor) -> Tensor:
        return self.soft_cap * torch.tanh(scores / self.soft_cap) if self.soft_cap else scores
