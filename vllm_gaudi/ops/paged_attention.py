"""Decode attention over a flat list of blocks. Its cost follows the list, not rows times the longest context."""

import warnings

import torch
from torch import Tensor

from vllm_gaudi.ops.cache import BlockList, KVCache
from vllm_gaudi.ops.rule import AttentionRule

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")


def paged_attention(query: Tensor, positions: Tensor, cache: KVCache, blocks: BlockList, rule: AttentionRule) -> Tensor:
    """Attend one query per sequence: [rows, heads, head_size] at `positions` [rows] gives the same shape.

    `blocks.owners` index the rows. A row that sees no key gives zeros.
    """
    rows, heads, head_size = query.shape
    keys, values = cache.gather(blocks.ids)
    kv_heads = keys.shape[2]
    owners = blocks.owners

    spread = query.index_select(0, owners).unflatten(1, (kv_heads, heads // kv_heads))
    scores = rule.scores(spread @ keys.permute(0, 2, 3, 1))  # [blocks, kv_heads, group, block_size]
    seen = rule.visible(positions.index_select(0, owners)[:, None], cache.key_positions(blocks))
    scores = torch.where(seen[:, None, None], scores, -torch.inf)

    # One softmax per row, across all its blocks. The finite floor keeps rows without keys from computing inf - inf.
    floor = scores.new_full((rows, *scores.shape[1:3]), torch.finfo(torch.float32).min)
    peaks = floor.index_reduce(0, owners, scores.amax(-1), "amax")
    # Rows are merged by matmul, where one row's NaN would reach all others.
    weights = (scores - peaks.index_select(0, owners)[..., None]).exp().nan_to_num()
    owned = owners == torch.arange(rows, device=query.device)[:, None]  # [rows, blocks]
    totals = (owned.float() @ weights.sum(-1).flatten(1)).clamp(min=1.0)  # a row's peak alone contributes 1
    weights = weights / totals.index_select(0, owners).view(-1, kv_heads, heads // kv_heads, 1)

    parts = weights.to(query.dtype) @ values.transpose(1, 2)  # [blocks, kv_heads, group, head_size]
    return (owned.to(query.dtype) @ parts.flatten(1)).view(rows, heads, head_size)
