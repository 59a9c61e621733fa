"""Finds the attention layers whose scores are too large for bfloat16, by the biases of their projections.

A bias that all queries share, times one that all keys share, adds the same to every score. The softmax ignores that,
but rounding does not: beside a score of 1,000, bfloat16 cannot hold a difference of less than 4.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from vllm_gaudi.log import logger
from vllm_gaudi.ops import AttentionRule

LARGE_SCORE = 32  # from here on, bfloat16 has steps of a quarter


def mark_large_scores(model: nn.Module, always: bool, on_any_rank: Callable[[bool], bool]) -> None:
    """Changes the rules of an adopted model's layers. Ranks must agree, or they would warm up different steps."""
    marked = 0
    layer: Any
    for owner in model.modules():
        for layer in owner.children():
            rule = _rule_of(layer)
            if rule is None:
                continue
            if always or on_any_rank(_score_of_biases(owner, layer.head_size) * rule.scale > LARGE_SCORE):
                _set_rule(layer, replace(rule, large_scores=True))
                marked += 1
    if marked:
        logger.info("Attention scores are computed in float32 in %d layers.", marked)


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
