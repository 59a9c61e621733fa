"""Implements decode attention over a flat list of blocks.

Its cost follows the list, not rows times the longest context.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded, lowest_score, widened
from vllm_gaudi.ops.cache import BlockList, KVCache
from vllm_gaudi.ops.fp8 import product_of_codes, rounded
from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.ops.partial import Partial
from vllm_gaudi.ops.rule import AttentionRule

warnings.filterwarnings("ignore", message=r"index_reduce\(\) is in beta")

_HIDDEN = lowest_score(torch.float32)


class Reading(NamedTuple):
    """Says how the cache is read."""

    in_place: bool = False  # entry i of the list is block i, so nothing is gathered
    # With this, an FP8 cache is not widened. Queries and softmax weights are rounded to FP8 in this range instead.
    fp8_limit: float | None = None


class Decoded(NamedTuple):
    """Each field begins with [queries, heads]."""

    output: Tensor
    peaks: Tensor  # of the scores, in float32
    sums: Tensor  # of their exponentials, relative to the peaks

    def as_partial(self) -> Partial:
        return Partial(self.output, self.peaks + self.sums.log())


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
    return attend_decodes(query, positions, cache, blocks, rule, sinks, Reading()).output


def attend_decodes(
    query: Tensor,
    positions: Tensor,
    cache: KVCache,
    blocks: BlockList,
    rule: AttentionRule,
    sinks: Tensor | None,
    reading: Reading,
    width: int = 1,
) -> Decoded:
    """Each row has `width` consecutive queries. Those act as further heads of their group, so each key is read once."""
    if width == 1:
        seen = rule.visible(positions.index_select(0, blocks.owners)[:, None], cache.key_positions(blocks))
        return _attend(query, seen[:, None, None], cache, blocks, rule, sinks, reading)

    _, heads, head_size = query.shape
    kv_heads = cache.keys.shape[1]
    as_heads = query.reshape(-1, width, heads, head_size).transpose(1, 2).flatten(1, 2)
    of_owners = positions.reshape(-1, width).index_select(0, blocks.owners)
    by_query = rule.visible(of_owners[..., None], cache.key_positions(blocks)[:, None])
    seen = by_query[:, None, None].expand(-1, 1, heads // kv_heads, -1, -1).flatten(2, 3)
    if sinks is not None:
        sinks = sinks[:, None].expand(-1, width).flatten()
    decoded = _attend(as_heads, seen, cache, blocks, rule, sinks, reading)
    return Decoded(*[field.unflatten(1, (heads, width)).transpose(1, 2).flatten(0, 1) for field in decoded])


def _attend(
    query: Tensor,
    seen: Tensor,
    cache: KVCache,
    blocks: BlockList,
    rule: AttentionRule,
    sinks: Tensor | None,
    reading: Reading,
) -> Decoded:
    """`seen` is [blocks, 1, 1 or the heads of a group, block_size]."""
    rows, heads, head_size = query.shape
    owners = blocks.owners
    # Rows are merged by matmul, where one row's NaN would reach all others.
    finite = widened(bounded(query))
    dtype = None if reading.fp8_limit else finite.dtype
    keys, values = cache.first_blocks(owners.shape[0], dtype) if reading.in_place else cache.gather(blocks.ids, dtype)
    scores = torch.where(seen, _scores(finite, owners, keys, rule, reading.fp8_limit), _HIDDEN)

    # Each block by itself, so that the second product need not wait for the scores of all blocks.
    block_peaks = scores.amax(-1, keepdim=True)
    weights = scores.softmax(-1)
    top_weights = weights.amax(-1, keepdim=True)
    weight_scales = None
    if reading.fp8_limit:
        weight_scales = top_weights / reading.fp8_limit  # so that each block's greatest weight is exact
        codes, _ = rounded(weights.flatten(0, 2), weight_scales.flatten(0, 2), reading.fp8_limit)
        parts = product_of_codes(codes.view_as(weights), values.transpose(1, 2), finite.dtype, transposed=False)
    else:
        parts = weights.to(values.dtype) @ values.transpose(1, 2)  # [blocks, kv_heads, group, head_size]

    # Rescale each block to its row's peak. The peaks start above _HIDDEN, so a block that is all hidden counts for 0.
    row_peaks = block_peaks.new_full((rows, *block_peaks.shape[1:]), _HIDDEN / 2)
    if sinks is not None:
        sinks = sinks.view(*block_peaks.shape[1:])
        row_peaks = torch.maximum(row_peaks, sinks)
    row_peaks.index_reduce_(0, owners, block_peaks, "amax")
    # A block's sum follows from its peak and the weight of that peak.
    block_sums = (block_peaks - row_peaks.index_select(0, owners)).exp() / top_weights
    owned = owners == torch.arange(rows, device=query.device)[:, None]  # [rows, blocks]
    row_sums = owned.float() @ block_sums.flatten(1)
    if sinks is not None:
        row_sums = row_sums + (sinks - row_peaks).exp().flatten(1)
    row_sums = row_sums.clamp(min=1.0)  # a row's peak alone contributes 1
    shares = block_sums / row_sums.index_select(0, owners).view_as(block_sums)
    if weight_scales is not None:
        shares = shares * weight_scales

    output = owned.to(parts.dtype) @ parts.mul_(shares).flatten(1)
    return Decoded(output.view(rows, heads, head_size).to(query.dtype), row_peaks.flatten(1, 2), row_sums[..., None])


def _scores(query: Tensor, owners: Tensor, keys: Tensor, rule: AttentionRule, fp8_limit: float | None) -> Tensor:
    """Gives each block's scores for its owner's query, as float32 [blocks, kv_heads, group, block_size]."""

    def for_each_block(by_row: Tensor) -> Tensor:
        return gather_rows(by_row, owners).unflatten(1, (keys.shape[2], -1))

    if not fp8_limit:
        return rule.scores(for_each_block(query), keys.permute(0, 2, 3, 1))
    codes, scales = (each.unflatten(0, query.shape[:2]) for each in rounded(query.flatten(0, 1), None, fp8_limit))
    products = product_of_codes(for_each_block(codes), keys.transpose(1, 2), torch.float32, transposed=True)
    return rule.capped(products * for_each_block(scales * rule.scale))
