"""Defines attention to some of the keys, with the sums that let such parts be merged exactly."""

from typing import NamedTuple

import torch
from torch import Tensor


class Partial(NamedTuple):
    output: Tensor  # [queries, heads, head_size]
    log_sum: Tensor  # [queries, heads, 1]: of the exponentials of their scores, up to a constant of the softmax mode


def merge(first: Partial, second: Partial) -> Partial:
    """Both are in float32."""
    lead = second.log_sum - first.log_sum
    output = first.output.lerp(second.output, lead.sigmoid())
    return Partial(output, torch.maximum(first.log_sum, second.log_sum) + (1 + (-lead.abs()).exp()).log())


def with_sinks(attended: Partial, sinks: Tensor) -> Partial:
    """`sinks` [heads] are scores without a value. The softmax mode must be "None"."""
    return merge(attended, Partial(torch.zeros_like(attended.output), sinks[:, None]))


def joined(parts: list[Partial]) -> Partial:
    """Puts the results of different queries one after the other."""
    return parts[0] if len(parts) == 1 else Partial(*(torch.cat(field) for field in zip(*parts, strict=True)))
