"""Implements attention for a tile of prompt tokens over the cache, which already holds the tile's own keys."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded, lowest_score, widened
from vllm_gaudi.ops.cache import BlockList, KVCache
from vllm_gaudi.ops.rule import AttentionRule

SoftmaxMode = Literal["None", "fast", "fp32"]  # as FusedSDPA spells them


def prefill_attention(
    query: Tensor,
    positions: Tensor,
    owners: Tensor,
    cache: KVCache,
    blocks: BlockList,
    rule: AttentionRule,
    *,
    fused: bool = False,
    softmax_mode: SoftmaxMode = "None",
    sinks: Tensor | None = None,
    last_visible: Tensor | None = None,
) -> Tensor:
    """Attends [queries, heads, head_size]; a query sees the blocks whose owner equals its own.

    Memory follows queries times listed keys, so feed a long chunk as several tiles. A query that sees no key gives
    finite garbage. Layers with a soft cap or with `sinks` [heads] use plain torch, whatever `fused` says. A query sees
    up to its own position, or to its entry of `last_visible`.
    """
    by_head = widened(bounded(query)).transpose(0, 1)[None]
    keys, values = (part.flatten(0, 1).transpose(0, 1)[None] for part in cache.gather(blocks.ids, by_head.dtype))
    mask = additive_mask(seen_in_tile(positions, owners, cache, blocks, rule, last_visible)[None, None], by_head.dtype)
    sinks = None if sinks is None else sinks.view(1, -1, 1, 1)
    output = masked_attention(by_head, keys, values, mask, rule, fused, softmax_mode, sinks)
    return output[0].transpose(0, 1).to(query.dtype)


def seen_in_tile(
    positions: Tensor,
    owners: Tensor,
    cache: KVCache,
    blocks: BlockList,
    rule: AttentionRule,
    last_visible: Tensor | None = None,
) -> Tensor:
    """Says which keys each query sees, as [queries, listed keys]."""
    last_visible = None if last_visible is None else last_visible[:, None, None]
    seen = rule.visible(positions[:, None, None], cache.key_positions(blocks), last_visible)
    return (seen & (owners[:, None] == blocks.owners)[..., None]).flatten(1)


def additive_mask(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return (~seen).to(dtype) * lowest_score(dtype)


def masked_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    rule: AttentionRule,
    fused: bool = False,
    softmax_mode: SoftmaxMode = "None",
    sinks: Tensor | None = None,
) -> Tensor:
    """Each input is [batch, heads, tokens, head_size], and `sinks` has a score for each of those heads and tokens.

    `mask` is added to the scores, and already holds the rule's window.
    """
    if rule.soft_cap or sinks is not None or not (fused or query.is_cpu):
        return _by_matmul(query, keys, values, mask, rule, sinks)
    if fused:
        from habana_frameworks.torch.hpex.kernels import FusedSDPA

        mode = mode_for(query.dtype, "fp32" if rule.large_scores else softmax_mode)
        # Positional only: mask, dropout, is_causal, scale, softmax mode, recompute.
        return FusedSDPA.apply(query, keys, values, mask, 0.0, False, rule.scale, mode, True)
    return F.scaled_dot_product_attention(query, keys, values, mask, scale=rule.scale, enable_gqa=True)


def mode_for(dtype: torch.dtype, wanted: SoftmaxMode) -> SoftmaxMode:
    """The kernel has its other modes for bfloat16 alone."""
    return wanted if dtype == torch.bfloat16 else "None"


def _by_matmul(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rule: AttentionRule, sinks: Tensor | None
) -> Tensor:
    """Takes one key head at a time, so that only its group's scores exist at once."""
    kv_heads = keys.shape[1]
    outputs = []
    for head, group in enumerate(query.chunk(kv_heads, dim=1)):
        scores = rule.scores(group, keys[:, head, None].mT)
        if mask is not None:
            scores = scores + mask
        weights = scores.softmax(-1)
        if sinks is not None:
            log_sums = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
            weights = weights * (log_sums - sinks.chunk(kv_heads, dim=1)[head]).sigmoid()
        outputs.append(weights.to(query.dtype) @ values[:, head, None])
    return torch.cat(outputs, dim=1)
