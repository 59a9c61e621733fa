"""Refuses a checkpoint that lacks a matrix, or one of those that vLLM joins into one.

vLLM's own check passes over every linear layer, table and expert, which would then hold whatever was in their memory.
So the first value of each matrix is set to NaN before loading, and looked at afterwards.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, compress

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.worker.unused_weights import linear_biases, reads_another_cache, unused_layers

Load = Callable[[nn.Module, ModelConfig], None]

_MOST_NAMED = 8


def requiring_every_matrix(load: Load, is_drafter: bool) -> Load:
    """A drafter's head may borrow its target's tables."""

    def load_or_refuse(model: nn.Module, model_config: ModelConfig) -> None:
        for _, first_values in _first_values(model, with_tables=not is_drafter):
            first_values.fill_(math.nan)
        for bias in linear_biases(model).values():
            bias.data.zero_()
        load(model, model_config)

        missing = _still_marked(list(_first_values(model, with_tables=not is_drafter)))
        if missing:
            owner = "drafter" if is_drafter else "checkpoint"
            named = ", ".join(missing[:_MOST_NAMED]) + ", and more" * (len(missing) > _MOST_NAMED)
            raise StartupError(f"The {owner} {model_config.model} lacks all or part of {named}.")

    return load_or_refuse


def _still_marked(values: list[tuple[str, Tensor]]) -> list[str]:
    """It reads each device once. A layer that vLLM has left out, such as an embedder's output head, is on none."""
    names: list[str] = []
    for device in {first_values.device for _, first_values in values if not first_values.is_meta}:
        own = [(name, first_values.flatten()) for name, first_values in values if first_values.device == device]
        owners = [name for name, first_values in own for _ in range(len(first_values))]
        is_marked = torch.cat([first_values.float() for _, first_values in own]).cpu().isnan()
        names += compress(owners, is_marked.tolist())
    return list(dict.fromkeys(names))


def _first_values(model: nn.Module, with_tables: bool) -> Iterator[tuple[str, Tensor]]:
    """Gives views of them, each with its parameter's name."""
    with_queries_alone = _projections_without_keys(model)
    unused = unused_layers(model)
    for name, layer in model.named_modules():
        if layer in unused:
            continue
        if _has_method(layer, UnquantizedLinearMethod):
            sizes = getattr(layer, "output_partition_sizes", [len(layer.weight)])
            first_rows = [0] if layer in with_queries_alone else accumulate(sizes[:-1], initial=0)
            for row in first_rows:
                yield f"{name}.weight", layer.weight.data[row : row + 1, :1]
        elif with_tables and _has_method(layer, UnquantizedEmbeddingMethod):
            yield f"{name}.weight", layer.weight.data[:1, :1]
        elif _has_method(layer, UnquantizedFusedMoEMethod) and hasattr(layer, "w13_weight"):
            gate_up = layer.w13_weight.data
            yield f"{name}.w13_weight", gate_up[:, 0, 0]
            yield f"{name}.w13_weight", gate_up[:, gate_up.shape[1] // 2, 0]
            yield f"{name}.w2_weight", layer.w2_weight.data[:, 0, 0]


def _has_method(layer: nn.Module, method: type) -> bool:
    return isinstance(getattr(layer, "quant_method", None), method)


def _projections_without_keys(model: nn.Module) -> set[nn.Module]:
    """A layer that reads another's cache has no keys or values of its own, and transformers saves none."""
    return {child for owner in model.modules() if reads_another_cache(owner) for child in owner.children()}
