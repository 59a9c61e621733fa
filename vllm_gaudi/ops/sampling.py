"""Defines the arithmetic of sampling, on float32 [rows, vocabulary] with one value of each option per row.

On a card its cost is the number of passes over such a tensor, so whatever can be is done on a few values a row.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_gaudi.ops.noise import exponential_noise


def batched_count_greater_than(x: Tensor, values: Tensor) -> Tensor:
    """Says how many entries of each row are at least its value [rows, 1]: that value's rank. The name is vLLM's."""
    return torch.ge(x, values).sum(dim=-1)


def candidates(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Says which tokens survive min-p, top-k and top-p, in that order. The best one always does.

    As in vLLM, top-k keeps all ties at its edge and top-p cuts through them. The stable sort drops the highest ids, so
    that a seeded request does not depend on the batch's shape.
    """
    ranked, order = logits.sort(dim=-1, descending=True, stable=True)
    floor = torch.maximum(ranked[:, :1] + temperature * min_p.log(), ranked.gather(1, top_k.long() - 1))
    last_above_floor = (_count_leading(ranked, lambda logit: logit >= floor) - 1).clamp(min=0)

    mass = (ranked / temperature).softmax(-1).cumsum(-1)
    wanted_mass = top_p * mass.gather(1, last_above_floor)
    last_needed = torch.minimum(_count_leading(mass, lambda so_far: so_far < wanted_mass), last_above_floor)
    last = torch.where(top_p < 1, last_needed, last_above_floor)

    edge = ranked.gather(1, last)
    wins_tie = torch.arange(logits.shape[1], device=logits.device) <= order.gather(1, last)
    return torch.where(wins_tie, logits >= edge, logits > edge)


def draw(logits: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Draws a token from each row's softmax, as int64 [rows, 1]. It depends only on that row, its key and its position.

    It also says for which rows that holds: one whose logits have overflowed has no softmax.

    A race of exponential clocks picks a group of neighbouring ids, and another a token of that group. That is as exact
    as one race of all tokens, and needs noise for twice the square root of their number. Similar distributions that
    share the noise mostly pick the same token.
    """
    vocabulary = logits.shape[1]
    size = _group_size(vocabulary)
    odds = logits.softmax(-1)
    whole = vocabulary - vocabulary % size
    group_odds = odds[:, :whole].unflatten(1, (-1, size)).sum(-1)
    if whole < vocabulary:
        group_odds = torch.cat((group_odds, odds[:, whole:].sum(-1, keepdim=True)), dim=1)

    clocks = exponential_noise(keys, positions, size + group_odds.shape[1])
    group = (group_odds / clocks[:, size:]).argmax(-1, keepdim=True)
    ids, real = _members(group, size, vocabulary)
    winner = (odds.gather(1, ids) * real / clocks[:, :size]).argmax(-1, keepdim=True)
    return ids.gather(1, winner), odds[:, :1] >= 0


def _count_leading(values: Tensor, holds: Callable[[Tensor], Tensor]) -> Tensor:
    """Counts, as [rows, 1], the entries for which `holds`. They must be a row's first. It looks at few of them."""
    length = values.shape[1]
    size = _group_size(length)
    whole_groups = holds(values[:, size - 1 :: size]).sum(-1, keepdim=True)
    places, real = _members(whole_groups, size, length)
    return whole_groups * size + (holds(values.gather(1, places)) & real).sum(-1, keepdim=True)


def _members(group: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
    """Gives the places [rows, size] of each row's group, and which of them lie within `length`."""
    places = group * size + torch.arange(size, device=group.device)
    return places.clamp(max=length - 1), places < length


def _group_size(length: int) -> int:
    return 1 << (math.isqrt(length).bit_length() - 1)
