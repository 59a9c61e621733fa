"""Implements decode attention over a flat list of blocks.

Its cost follows the list, not rows times the longest context.
"""

import warnings

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded, lowest_score, widened
from vllm_gaudi.ops.cache import BlockList, KVCache
from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.ops.rule import AttentionRule

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")

_HIDDEN = lowest_score(torch.float32)


def paged_attention(
    query: Tensor,
    positions: Tensor,
    cache: KVCache,
    blocks: BlockList,
    rule: AttentionRule,
    *,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends one query per sequence, and gives the shape of `query`, which is [rows, heads, head_size].

    `blocks.owners` index the rows. A row that sees no key gives zeros. `sinks` [heads] are scores that join the
    softmax and have no value.
    """
    seen = rule.visible(positions.index_select(0, blocks.owners)[:, None], cache.key_positions(blocks))
    return _attend(query, seen[:, None, None], cache, blocks, rule, sinks)


def paged_attention_of_runs(
    query: Tensor, positions: Tensor, cache: KVCache, blocks: BlockList, rule: AttentionRule, sinks: Tensor | None
) -> Tensor:
    """Attends several queries per sequence: [rows * queries, heads, head_size] at `positions` [rows, queries].

    A row's queries are taken as further heads of their group, so each key is read once.
    """
    width = positions.shape[1]
    _, heads, head_size = query.shape
    kv_heads = cache.keys.shape[1]
    as_heads = query.reshape(-1, width, heads, head_size).transpose(1, 2).flatten(1, 2)
    by_query = rule.visible(positions.index_select(0, blocks.owners)[..., None], cache.key_positions(blocks)[:, None])
    seen = by_query[:, None, None].expand(-1, 1, heads // kv_heads, -1, -1).flatten(2, 3)
    if sinks is not None:
        sinks = sinks[:, None].expand(-1, width).flatten()
    output = _attend(as_heads, seen, cache, blocks, rule, sinks)
    return output.unflatten(1, (heads, width)).transpose(1, 2).flatten(0, 1)


def _attend(
    query: Tensor, seen: Tensor, cache: KVCache, blocks: BlockList, rule: AttentionRule, sinks: Tensor | None
) -> Tensor:
    """`seen` is [blocks, 1, 1 or the heads of a group, block_size]."""
    rows, heads, head_size = query.shape
    owners = blocks.owners
    # Rows are merged by matmul, where one row's NaN would reach all others.
    finite = widened(bounded(query))
    keys, values = cache.gather(blocks.ids, finite.dtype)

    spread = gather_rows(finite, owners).unflatten(1, (keys.shape[2], -1))
    scores = rule.scores(spread, keys.permute(0, 2, 3, 1))  # [blocks, kv_heads, group, block_size]
    scores = torch.where(seen, scores, _HIDDEN)

    # Each block by itself, so that the second product need not wait for the scores of all blocks.
    block_peaks = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1)
    parts = weights.to(values.dtype) @ values.transpose(1, 2)  # [blocks, kv_heads, group, head_size]

    # Rescale each block to its row's peak. The peaks start above _HIDDEN, so a block that is all hidden counts for 0.
    row_peaks = block_peaks.new_full((rows, *block_peaks.shape[1:]), _HIDDEN / 2)
    if sinks is not None:
        sinks = sinks.view(*block_peaks.shape[1:])
        row_peaks = torch.maximum(row_peaks, sinks)
    row_peaks.index_reduce_(0, owners, block_peaks, "amax")
    # A block's sum follows from its peak and the weight of that peak.
    block_sums = (block_peaks - row_peaks.index_select(0, owners)).exp() / weights.amax(-1, keepdim=True)
    owned = owners == torch.arange(rows, device=query.device)[:, None]  # [rows, blocks]
    row_sums = owned.float() @ block_sums.flatten(1)
    if sinks is not None:
        row_sums = row_sums + (sinks - row_peaks).exp().flatten(1)
    row_sums = row_sums.clamp(min=1.0)  # a row's peak alone contributes 1
    shares = block_sums / row_sums.index_select(0, owners).view_as(block_sums)

    output = owned.to(parts.dtype) @ parts.mul_(shares).flatten(1)
    return output.view(rows, heads, head_size).to(query.dtype)
