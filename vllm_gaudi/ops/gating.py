"""Chooses experts for each token, at static shapes. Gaudi has no fused op for this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# From this many logical experts on (DeepSeek-V3 has 256), shrinking the candidates beats masking them.
_MANY_EXPERTS = 256

CustomRouting = Callable[[Tensor, Tensor, int, bool], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Routing:
    """Holds how a layer routes its tokens."""

    experts: int  # redundant copies included
    top_k: int
    redundant_experts: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    custom: CustomRouting | None = None  # (hidden, logits, top_k, renormalize) to (weights, ids)

    @property
    def logical_experts(self) -> int:
        return self.experts - self.redundant_experts

    def __post_init__(self) -> None:
        if self.scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"expert scoring must be softmax or sigmoid, not {self.scoring!r}")
        if not 1 <= self.top_groups <= self.groups or self.logical_experts % self.groups:
            raise ValueError(f"cannot pick {self.top_groups} of {self.groups} equal groups of {self.logical_experts}")
        if not 1 <= self.top_k <= self.logical_experts // self.groups * self.top_groups:
            raise ValueError(f"top_k={self.top_k} is outside the number of experts that can be picked")


@dataclass(frozen=True)
class Gating:
    """It is a routing with the kernel that `select_gating` picked for it."""

    routing: Routing
    kernel: Literal["custom", "ungrouped", "masked groups", "compact groups"]

    def __call__(self, hidden: Tensor, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Gives float32 weights and int64 ids, [tokens, top_k], from `logits` [tokens, logical experts].

        The correction `bias` steers the choice and stays out of the weights.
        """
        routing = self.routing
        if routing.custom is not None:
            weights, ids = routing.custom(hidden, logits, routing.top_k, routing.renormalize)
            return weights.float() * routing.scale, ids.long()

        scores = logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()
        merit = scores if bias is None else scores + bias.float()
        if self.kernel == "ungrouped":
            ids = merit.topk(routing.top_k, sorted=False).indices
        else:
            pick = _compact_groups if self.kernel == "compact groups" else _masked_groups
            ids = pick(merit.unflatten(-1, (routing.groups, -1)), routing, bias is not None)
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * routing.scale, ids


def select_gating(routing: Routing) -> Gating:
    """This is the one place where a gating kernel is chosen."""
    if routing.custom is not None:
        return Gating(routing, "custom")
    if routing.top_groups == routing.groups:  # no group is ever dropped, as with Kimi-K2's single group of 384
        return Gating(routing, "ungrouped")
    return Gating(routing, "compact groups" if routing.logical_experts >= _MANY_EXPERTS else "masked groups")


def _masked_groups(merit: Tensor, routing: Routing, by_best_two: bool) -> Tensor:
    """Takes the top k of all experts, with the losing groups of `merit` [tokens, groups, size] masked out."""
    rank = merit.topk(min(2, merit.shape[-1])).values.sum(-1) if by_best_two else merit.amax(-1)
    winners = rank.topk(routing.top_groups, sorted=False).indices
    penalty = torch.full_like(rank, -torch.inf).scatter(1, winners, 0.0)
    return (merit + penalty[..., None]).flatten(1).topk(routing.top_k, sorted=False).indices


def _compact_groups(merit: Tensor, routing: Routing, by_best_two: bool) -> Tensor:
    """Ranks groups by two maxima instead of a top-k, and searches only the winning groups' experts."""
    size = merit.shape[-1]
    rank, best = merit.max(-1, keepdim=True)
    if by_best_two and size > 1:
        rank = rank + merit.scatter(-1, best, -torch.inf).amax(-1, keepdim=True)
    winners = rank.squeeze(-1).topk(routing.top_groups, sorted=False).indices
    candidates = merit.gather(1, winners[..., None].expand(-1, -1, size))
    places = candidates.flatten(1).topk(routing.top_k, sorted=False).indices
    return winners.gather(1, places // size) * size + places % size
