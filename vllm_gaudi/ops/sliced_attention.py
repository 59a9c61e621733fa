"""Implements attention to one part of a long context at a time, with the sums that let parts be merged exactly.

It calls the op under FusedSDPA, which also returns each query's greatest score and the inverse of its sum.
"""

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded, widened
from vllm_gaudi.ops.cache import BlockList, KVCache
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.ops.partial import Partial, joined, merge
from vllm_gaudi.ops.prefill_attention import SoftmaxMode, additive_mask, mode_for, seen_in_tile
from vllm_gaudi.ops.rule import AttentionRule

MASKED_QUERIES = 2048  # in one call with a mask, which keeps 4 bytes for each head, query and key
_OP_ARGUMENTS = 11


def bridge_offers_slices(softmax_mode: SoftmaxMode) -> bool:
    """The bridge's own wrapper never asks for the sums in mode fp32, so neither do we."""
    op = getattr(torch.ops.hpu, "sdpa_recomp_fwd", None)
    return op is not None and len(op.default._schema.arguments) >= _OP_ARGUMENTS and softmax_mode != "fp32"


def attend_causally(query: Tensor, keys: Tensor, values: Tensor, scale: float, softmax_mode: SoftmaxMode) -> Partial:
    """Attends consecutive tokens to their own keys. Each tensor is [tokens, heads, head_size].

    The op's own causal path gives peaks and sums that are too inexact to merge. So each part of the queries attends to
    its own keys under a mask, and to those of the earlier parts without one.
    """
    size = MASKED_QUERIES if query.shape[0] > MASKED_QUERIES else MASKED_QUERIES // 2  # which masks fewer pairs
    queries, own_keys, own_values = (x.split(size) for x in (bounded(query), keys, values))
    mask = _causal_mask(queries[0])
    results = []
    for index, part in enumerate(queries):
        if 0 < index == len(queries) - 1:  # it may be shorter
            mask = _causal_mask(part)
        result = _attend(part, *_by_key_heads(own_keys[index], own_values[index]), mask, scale, softmax_mode)
        if index:
            earlier = _by_key_heads(keys[: index * size], values[: index * size])
            result = merge(result, _attend(part, *earlier, None, scale, softmax_mode))
        results.append(result)
    return joined(results)


def attend_to_slice(
    query: Tensor,
    cache: KVCache,
    blocks: BlockList,
    start: Tensor,
    scale: float,
    softmax_mode: SoftmaxMode,
    expansion: Expansion | None = None,
) -> Partial:
    """Attends every query to those listed keys that lie before the position `start` [1]. There must be at least one.

    With an `expansion`, the cache holds latents, from which it makes each head's keys and values.
    """
    keys, values = (part.flatten(0, 1) for part in cache.gather(blocks.ids, query.dtype))
    listed = _by_key_heads(*((keys, values) if expansion is None else expansion.expand(keys)))
    mask = _mask(cache.key_positions(blocks).view(1, -1) < start, query)
    return joined([_attend(part, *listed, mask, scale, softmax_mode) for part in bounded(query).split(MASKED_QUERIES)])


def attend_to_tile(
    query: Tensor,
    positions: Tensor,
    owners: Tensor,
    cache: KVCache,
    blocks: BlockList,
    rule: AttentionRule,
    softmax_mode: SoftmaxMode,
) -> Partial:
    """Computes what `prefill_attention` does, with the sums."""
    listed = _by_key_heads(*(part.flatten(0, 1) for part in cache.gather(blocks.ids, query.dtype)))
    mask = _mask(seen_in_tile(positions, owners, cache, blocks, rule), query)
    return _attend(bounded(query), *listed, mask, rule.scale, softmax_mode)


def _mask(seen: Tensor, query: Tensor) -> Tensor:
    """Makes a mask from [queries or 1, keys], in the dtype that the op computes in."""
    return additive_mask(seen[None, None, None], torch.float32 if query.dtype == torch.float16 else query.dtype)


def _causal_mask(query: Tensor) -> Tensor:
    places = torch.arange(query.shape[0], dtype=torch.int32, device=query.device)
    return _mask(places[:, None] >= places, query)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, softmax_mode: SoftmaxMode
) -> Partial:
    """The keys and values are as `_by_key_heads` gives them."""
    query = _by_key_head(query, keys.shape[1])
    output, peaks, inverse_sums, _ = torch.ops.hpu.sdpa_recomp_fwd(
        query,
        keys,
        values,
        mask,
        0.0,  # dropout
        scale,
        False,  # is_causal
        True,  # requires_backward, for which it returns the peaks and sums
        mode_for(query.dtype, softmax_mode),
        None,  # valid_seq_len
        "left",  # seq_padding_type
    )
    log_sum = peaks.float() - inverse_sums.float().log()
    return Partial(_by_token(output).float(), _by_token(log_sum))


def _by_key_heads(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return _by_key_head(keys, keys.shape[1]), _by_key_head(values, keys.shape[1])


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """Turns [tokens, heads, size] into [1, kv_heads, group, tokens, size]. A copy, since the op misreads a slice."""
    by_head = widened(x).transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return by_head.unflatten(0, (1, kv_heads, -1))


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(0, 2).transpose(0, 1)
