"""Implements attention that looks both ways and has no cache: that of text encoders and of image towers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import widened
from vllm_gaudi.ops.prefill_attention import additive_mask, masked_attention
from vllm_gaudi.ops.rule import AttentionRule

# Query-key pairs in one masked call, which keeps 4 bytes for each and each head. A mask of 2^29 gives garbage.
MOST_PAIRS = 1 << 26


def attend_where(
    query: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None, rule: AttentionRule, fused: bool
) -> Tensor:
    """Each input is [batch, tokens, heads, head_size], and `seen` broadcasts to [batch, queries, keys].

    None sees all.
    """
    by_head, keys, values = (widened(part).transpose(1, 2) for part in (query, keys, values))
    mask = None if seen is None else additive_mask(seen[:, None], by_head.dtype)
    return masked_attention(by_head, keys, values, mask, rule, fused).transpose(1, 2).to(query.dtype)


def within_window(query_positions: Tensor, key_positions: Tensor, window: int) -> Tensor:
    """Says which keys lie within each query's window, as [queries, keys]. The window reaches as far to each side."""
    return (query_positions[:, None] - key_positions).abs() < window


def attend_segment_by_segment(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Sequence[int], rule: AttentionRule
) -> Tensor:
    """Attends at exact sizes, for the CPU.

    Each is [1, tokens, heads, head_size]. Tokens after the last segment get zeros.
    """

    def attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not rule.window:
            return attend_where(query, keys, values, None, rule, fused=False)
        positions = torch.arange(query.shape[1])
        return attend_where(query, keys, values, within_window(positions, positions, rule.window)[None], rule, False)

    sizes = [*lengths, query.shape[1] - sum(lengths)]
    *segments, padding = zip(*(part.split(sizes, dim=1) for part in (query, keys, values)), strict=True)
    return torch.cat([*(attend(*segment) for segment in segments), torch.zeros_like(padding[0])], dim=1)


def attend_in_segments(
    query: Tensor, keys: Tensor, values: Tensor, ends: Tensor, longest: int | None, rule: AttentionRule, fused: bool
) -> Tensor:
    """Each input is [1, tokens, heads, head_size].

    A token sees its own segment, and the tokens after the last are padding.

    `ends` is a 0 and then where each segment ends, padded with zeros or with the last. If no segment has more than
    `longest` tokens, the work is linear in their number.
    """
    tokens = query.shape[1]
    starts_here = ends.new_zeros(tokens + 1).index_add(0, ends, torch.ones_like(ends))
    segments = starts_here[:-1].cumsum(0)
    if longest and tokens % longest == 0:
        return _attend_to_neighbours(query[0], keys[0], values[0], segments, longest, rule, fused)
    calls = 1
    while tokens * tokens > calls * MOST_PAIRS:
        calls *= 2
    outputs = []
    for some_queries, own_segments in zip(query.chunk(calls, dim=1), segments.chunk(calls), strict=True):
        seeing = segments[:1] if ends.shape[0] == 2 else own_segments  # one segment needs no mask for each query
        outputs.append(attend_where(some_queries, keys, values, (seeing[:, None] == segments)[None], rule, fused))
    return outputs[0] if calls == 1 else torch.cat(outputs, dim=1)


def _attend_to_neighbours(
    query: Tensor, keys: Tensor, values: Tensor, segments: Tensor, size: int, rule: AttentionRule, fused: bool
) -> Tensor:
    """Attends each `size` queries to their own keys, and to as many before and after them."""

    def with_neighbours(x: Tensor) -> Tensor:
        own = x.unflatten(0, (-1, size))
        edge = torch.zeros_like(own[:1])  # no segment has the number 0
        return torch.cat((torch.cat((edge, own[:-1])), own, torch.cat((own[1:], edge))), dim=1)

    seen = segments.view(-1, size, 1) == with_neighbours(segments)[:, None]
    near_keys = with_neighbours(keys)
    near_values = with_neighbours(values)
    output = attend_where(query.unflatten(0, (-1, size)), near_keys, near_values, seen, rule, fused)
    return output.flatten(0, 1)[None]
