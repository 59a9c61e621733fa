"""Scales float32 vectors to a length of 1. A card's compiler is known to get the plain form wrong for prompts."""

from typing import Literal

import torch
from torch import Tensor

L2Form = Literal["plain", "fused", "eager"]
_EPSILON = 1e-6


def l2_norm(x: Tensor, form: L2Form = "plain") -> Tensor:
    """Normalises the last axis. The form "fused" is the bridge's kernel, and "eager" leaves the graph for its sum."""
    if form == "fused":
        return torch.ops.hpu.l2_norm.default(x, epsilon=_EPSILON)
    squares = x * x
    total = torch.ops.vllm_gaudi.eager_sum(squares) if form == "eager" else _sum(squares)
    return x * (total + _EPSILON).rsqrt()


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


# The bridge runs an op that it does not know by itself, between two recipes.
_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("eager_sum(Tensor x) -> Tensor")
_library.impl("eager_sum", _sum, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gaudi::eager_sum", _sum, lib=_library)
