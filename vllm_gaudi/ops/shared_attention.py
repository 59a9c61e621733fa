"""Implements decode attention to blocks that several sequences share. Each is read once, for all of them."""

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded, lowest_score, widened
from vllm_gaudi.ops.cache import KVCache
from vllm_gaudi.ops.partial import Partial
from vllm_gaudi.ops.rule import AttentionRule


def attend_to_shared(query: Tensor, readers: Tensor, cache: KVCache, ids: Tensor, rule: AttentionRule) -> Partial:
    """`readers` [queries, blocks] says who sees all keys of each block. The result is in float32.

    A query that reads none gets a sum so small that merging ignores it.
    """
    finite = widened(bounded(query))
    keys, values = (part.flatten(0, 1).transpose(0, 1) for part in cache.gather(ids, finite.dtype))
    kv_heads = keys.shape[0]
    group = query.shape[1] // kv_heads
    by_key_head = finite.unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
    scores = rule.scores(by_key_head, keys.mT)  # [kv_heads, queries * group, keys]
    by_block = scores.unflatten(2, (-1, cache.block_size)).unflatten(1, (-1, group))
    scores = torch.where(readers[:, None, :, None], by_block, lowest_score(torch.float32)).flatten(3).flatten(1, 2)

    peaks = scores.amax(-1, keepdim=True)
    odds = (scores - peaks).exp()
    sums = odds.sum(-1, keepdim=True)
    output = (odds.to(values.dtype) @ values) / sums

    def by_query(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)

    return Partial(by_query(output), by_query(peaks + sums.log()))
