"""Defines attention to the keys that an indexer has chosen for each query.

A key's index score is a weighted sum, over the indexer's heads, of the positive part of its product with their queries.
"""

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded, lowest_score, widened
from vllm_gaudi.ops.rule import AttentionRule

_HIDDEN = lowest_score(torch.float32)
_UNSCALED = AttentionRule(scale=1.0)  # a positive factor changes no choice


def best_positions(queries: Tensor, weights: Tensor, keys: Tensor, seen: Tensor, count: int) -> Tensor:
    """Gives the positions of each query's best keys, as [requests, queries, count].

    It takes queries [requests, queries, heads, size], their heads' weights, and keys [requests, positions, size].
    `seen` is [requests, queries, positions]. A query that sees fewer than `count` keys also gets some that it does not.
    """
    products = _UNSCALED.scores(widened(queries).flatten(1, 2), widened(keys).mT).unflatten(1, weights.shape[1:])
    scores = (products.relu() * weights[..., None].float()).sum(2)
    return torch.where(seen, scores, _HIDDEN).topk(count, sorted=False).indices


def attend_to_latents(query: Tensor, latents: Tensor, seen: Tensor, rule: AttentionRule) -> Tensor:
    """Takes absorbed queries [queries, heads, size], and gives the same shape. `seen` is [queries, keys].

    The latents are [keys, size], or [queries, keys, size] where each query has its own.
    """
    finite = widened(bounded(query))
    latents = latents.to(finite.dtype)
    weights = torch.where(seen[:, None], rule.scores(finite, latents.mT), _HIDDEN).softmax(-1)
    return (weights.to(latents.dtype) @ latents).to(query.dtype)
