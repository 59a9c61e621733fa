"""Finds the attention layers whose scores are too large for bfloat16, by the biases of their projections.

A bias that all queries share, times one that all keys share, adds the same to every score. The softmax ignores that,
but rounding does not: beside a score of 1,000, bfloat16 cannot hold a difference of less than 4. FP8 cannot
even hold such keys, so those layers keep their cache in the model's dtype.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.log import logger
from vllm_gaudi.ops import AttentionRule

LARGE_SCORE = 32  # from here on, bfloat16 has steps of a quarter


def mark_large_scores(model: nn.Module, rounds_scores: bool, always: bool, on_any_rank: Callable[[bool], bool]) -> None:
    """Changes an adopted model's layers. Ranks must agree, or they would warm up different steps.

    Where the device `rounds_scores`, the large ones become float32, or with `always`, all.
    """
    marked = 0
    large: list[Any] = []
    layer: Any
    for owner in model.modules():
        for layer in owner.children():
            rule = _rule_of(layer)
            if rule is None or not (rounds_scores or _has_fp8_cache(layer)):
                continue
            is_large = on_any_rank(_score_of_biases(owner, layer.head_size) * rule.scale > LARGE_SCORE)
            if is_large:
                large.append(layer)
            if rounds_scores and (is_large or always):
                _set_rule(layer, replace(rule, large_scores=True))
                marked += 1
    if marked:
        logger.info("Attention scores are computed in float32 in %d layers.", marked)
    _keep_out_of_fp8(model, {layer.paged.source or layer.paged for layer in large if _has_fp8_cache(layer)})


def _has_fp8_cache(layer: Any) -> bool:
    return hasattr(layer, "paged") and layer.paged.spec.fp8


def _keep_out_of_fp8(model: nn.Module, writers: set[LayerAttention]) -> None:
    """Changes those layers, and any that read their caches."""
    layer: Any
    for layer in model.modules():
        if _has_fp8_cache(layer) and (layer.paged.source or layer.paged) in writers:
            layer.paged.spec = replace(layer.paged.spec, fp8=False)
            layer.paged.scales = None
            layer.kv_cache_dtype = "auto"  # vLLM's planner reads these two
            layer.kv_cache_torch_dtype = layer.paged.spec.dtype
    if writers:
        logger.info("%d layers have keys too large for FP8, and keep them in the model's dtype.", len(writers))


def _attention_of(layer: nn.Module) -> Any:
    """A tower's layer has none, and holds its rule itself."""
    return getattr(layer, "paged", None) or getattr(layer, "two_way", None)


def _rule_of(layer: nn.Module) -> AttentionRule | None:
    attention = _attention_of(layer)
    rule = attention.spec.rule if attention else getattr(layer, "rule", None)
    return rule if isinstance(rule, AttentionRule) else None


def _set_rule(layer: Any, rule: AttentionRule) -> None:
    if attention := _attention_of(layer):
        attention.spec = replace(attention.spec, rule=rule)
    else:
        layer.rule = rule


def _score_of_biases(owner: nn.Module, head_size: int) -> float:
    """Gives a bound, under any rotation, from the two longest biases of a head.

    Each is 1 longer, since the part of a query or key that varies meets the other's bias too.
    """
    by_head = (bias.view(-1, head_size) for bias in _biases(owner) if len(bias) % head_size == 0)
    lengths = sorted(float(torch.linalg.vector_norm(bias, dim=1).max()) for bias in by_head)
    return prod(length + 1 for length in lengths[-2:])


def _biases(owner: nn.Module) -> Iterator[Tensor]:
    """Gives the bias of each projection that may feed the attention. Several may be stacked in one layer."""
    for layer in owner.children():
        bias = getattr(layer, "bias", None)
        if isinstance(layer, LinearBase) and not isinstance(layer, RowParallelLinear) and bias is not None:
            yield from bias.data.cpu().float().contiguous().split(getattr(layer, "output_partition_sizes", len(bias)))
