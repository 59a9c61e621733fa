"""Gives the linear layers of a model's stack their low-rank terms."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    LinearMethodBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.features.lora.latent import IdleChannels, LatentLowRank, with_unit_rows
from vllm_gaudi.features.lora.linear import LowRank
from vllm_gaudi.model.regions import decoder_layers
from vllm_gaudi.plugin.adopt.latent import LatentAttention
from vllm_gaudi.plugin.adopt.lora.room import Modules, Room
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.quantization.linear import whole_sizes
from vllm_gaudi.weights.share import Span

_PLAIN_FORWARDS = (ColumnParallelLinear.forward, RowParallelLinear.forward, ReplicatedLinear.forward)


class WithLowRank(LinearMethodBase):
    """Stands for a layer's `quant_method`. So the term joins before the ranks' results are summed or gathered."""

    def __init__(self, method: QuantizeMethodBase, low_rank: LowRank) -> None:
        self.method = method
        self.low_rank = low_rank

    def create_weights(self, *args: object, **kwargs: object) -> None:
        raise AssertionError("the layer has its weights already")

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.method.apply(layer, x, bias) + self.low_rank(x)


def _forward_with_low_rank(layer: Any, x: Tensor) -> Tensor | tuple[Tensor, Tensor | None]:
    """It is for a layer with a forward of its own, which may pass its `quant_method` by."""
    result = type(layer).forward(layer, x)
    return (result[0] + layer.low_rank(x), result[1]) if isinstance(result, tuple) else result + layer.low_rank(x)


def add_low_ranks(model: nn.Module, room: Room) -> None:
    latents = {layer.expanding: layer for layer in model.modules() if isinstance(layer, LatentAttention)}
    for layer, name in _linears_of_stack(model).items():
        if layer in latents:
            _add_to_latent(name, layer, latents[layer], room)
        elif _runs_as_loaded(layer):
            _add_to_linear(model, name, layer, room)


def widen_like_target(drafter: nn.Module, room: Room) -> None:
    if any(isinstance(low_rank, LatentLowRank) for low_rank in room.low_ranks):
        for layer in drafter.modules():
            if isinstance(layer, LatentAttention):
                layer.take_low_rank(IdleChannels(room.space.rank, layer.spec.heads, layer.expanded_rows[0]))


def _linears_of_stack(model: nn.Module) -> dict[Any, str]:
    """Gives each with its shortest name. Any other leads through a wrapper of vLLM's that holds it too."""
    within_stack = {module for layer in decoder_layers(model, attention_layers) for module in layer.modules()}
    names: dict[Any, str] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, LinearBase) and layer in within_stack:
            names[layer] = min(names.get(layer, name), name, key=lambda each: each.count("."))
    return names


def _runs_as_loaded(layer: LinearBase) -> bool:
    """A convolution is a linear layer only to be loaded."""
    weight = getattr(layer, "weight", None)  # a packed one is elsewhere
    if weight is not None and not (weight.numel() and weight.dim() == 2):
        return False
    has_collective = isinstance(layer, RowParallelLinear) or getattr(layer, "gather_output", False)
    return type(layer).forward in _PLAIN_FORWARDS or not has_collective


def _of_rank(length: int, whole: int) -> Span:
    return Span.of_rank(length, whole, get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size())


def _add_to_latent(name: str, layer: Any, attention: LatentAttention, room: Room) -> None:
    if room.is_wanted(name):
        latent = layer.input_size
        low_rank = LatentLowRank(latent, attention.spec.heads, attention.expanded_rows, room.space, room.compiler)
        attention.take_low_rank(low_rank)
        rows = _of_rank(layer.output_size_per_partition, layer.output_size)
        room.add(low_rank, Span(0, latent, latent), {name: {0: [rows]}}, prepare=with_unit_rows)


def _add_to_linear(model: Any, name: str, layer: Any, room: Room) -> None:
    owner_name, _, own_name = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    packed = getattr(owner, "packed_modules_mapping", model.packed_modules_mapping)
    names = [f"{owner_name}.{module}" for module in packed.get(own_name, [own_name])]
    parts = _rows_of_parts(layer, owner)
    if len(names) > len(parts):
        return
    surplus = len(parts) - len(names)  # which the first of the checkpoint's modules holds too
    projections = [_joined(parts[: 1 + surplus]), *([part] for part in parts[1 + surplus :])]
    modules = _modules_in(model, owner, own_name, names, projections)
    if wanted := {module: outputs for module, outputs in modules.items() if room.is_wanted(module, name)}:
        inputs = _of_rank(getattr(layer, "input_size_per_partition", layer.input_size), layer.input_size)
        sizes = [sum(span.length for span in spans) for spans in projections]
        low_rank = LowRank(inputs.length, sizes, room.space, room.compiler)
        room.add(low_rank, inputs, wanted, len(projections))
        if type(layer).forward in _PLAIN_FORWARDS:
            layer.quant_method = WithLowRank(layer.quant_method, low_rank)
        else:
            layer.low_rank = low_rank
            layer.forward = MethodType(_forward_with_low_rank, layer)


def _rows_of_parts(layer: Any, owner: Any) -> list[Span]:
    """Gives this rank's rows of each matrix that the layer joins.

    Where Mamba2 has one group for several ranks, vLLM makes one matrix of all, and each rank keeps that group whole.
    """
    if hasattr(owner, "ssm_state_size") and layer is owner.in_proj and len(layer.output_partition_sizes) == 1:
        inner, heads = (_of_rank(size // owner.tp_size, size) for size in (owner.intermediate_size, owner.num_heads))
        groups = owner.groups_ssm_state_size // owner.tp_size
        return [inner, inner, Span(0, groups, groups), Span(0, groups, groups), heads]
    return list(map(_of_rank, layer.output_partition_sizes, whole_sizes(layer)))


def _joined(parts: Sequence[Span]) -> list[Span]:
    """Gives the same rows, within one matrix that holds all the parts."""
    whole = sum(part.whole for part in parts)
    firsts = (sum(part.whole for part in parts[:index]) for index in range(len(parts)))
    return [Span(first + part.start, part.length, whole) for first, part in zip(firsts, parts, strict=True)]


def _modules_in(model: Any, owner: nn.Module, name: str, names: list[str], projections: list[list[Span]]) -> Modules:
    """Gives the checkpoint's modules that one layer holds."""
    modules = {module: {index: projections[index]} for index, module in enumerate(names)}
    if len(names) == 3 and vllm_version.has_keys_for_values(owner, name):
        modules[names[1]] |= modules.pop(names[2])
    if len(names) == 3 and _reorders_for_rotary(model):
        return {names[2]: modules[names[2]]}
    return modules


def _reorders_for_rotary(model: Any) -> bool:
    """Some loaders reorder the rows of queries and keys."""
    is_folded = getattr(getattr(model, "config", None), "fold_rope_weights", False)
    return is_folded or any(hasattr(module, "permute_qk_weight_for_rotary") for module in model.modules())
