"""Gives the linear layers of a model's stack their low-rank terms, and finds what adapters call them."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearMethodBase, RowParallelLinear
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.models.interfaces import supports_lora

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.errors import StartupError, unsupported
from vllm_gaudi.features.lora.adapter import Fitter, Target
from vllm_gaudi.features.lora.linear import LowRank, SlotSpace
from vllm_gaudi.model.regions import decoder_layers
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.quantization.linear import whole_sizes
from vllm_gaudi.weights.share import Span

_PLAIN_FORWARDS = (ColumnParallelLinear.forward, RowParallelLinear.forward)
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*")


class WithLowRank(LinearMethodBase):
    """Stands for a layer's `quant_method`. So the term joins before the ranks' results are summed or gathered."""

    def __init__(self, method: QuantizeMethodBase, low_rank: LowRank) -> None:
        self.method = method
        self.low_rank = low_rank

    def create_weights(self, *args: object, **kwargs: object) -> None:
        raise AssertionError("the layer has its weights already")

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.method.apply(layer, x, bias) + self.low_rank(x)


def add_low_ranks(
    model: nn.Module, space: SlotSpace, only: Collection[str] | None, compiler: Compiler
) -> tuple[list[LowRank], Fitter]:
    """`only` names the modules that may take an adapter, as vLLM or a checkpoint calls them."""
    is_fit = supports_lora(model)
    if not is_fit:
        raise unsupported(f"LoRA for {type(model).__name__}, which vLLM does not declare fit for it,")
    ranks = (get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size())
    low_ranks: list[LowRank] = []
    targets: dict[str, Target] = {}
    for name, layer in list(_plain_linears(model)):
        owner, _, own_name = name.rpartition(".")
        sizes = zip(layer.output_partition_sizes, whole_sizes(layer), strict=True)
        rows = [Span.of_rank(own, whole, *ranks) for own, whole in sizes]
        inputs = Span.of_rank(layer.input_size_per_partition, layer.input_size, *ranks)
        modules = _modules_in(model, model.get_submodule(owner), own_name, rows)
        own_targets = {
            f"{owner}.{module}": Target(len(low_ranks), inputs, outputs, len(rows))
            for module, outputs in modules.items()
            if only is None or module in only or own_name in only
        }
        if own_targets:
            targets |= own_targets
            low_ranks.append(LowRank(inputs.length, layer.output_partition_sizes, space, compiler))
            layer.quant_method = WithLowRank(layer.quant_method, low_ranks[-1])
    if not targets:
        raise StartupError("No layer of this model can take an adapter, within --lora-target-modules.")
    return low_ranks, Fitter(targets, _renaming(model, targets), space)


def _plain_linears(model: nn.Module) -> Iterator[tuple[str, ColumnParallelLinear | RowParallelLinear]]:
    """Gives the linear layers that are certain to run as they were loaded.

    State layers and latent attention rearrange theirs.
    """
    within_stack = {id(module) for layer in decoder_layers(model, attention_layers) for module in layer.modules()}
    mixers = (module for module in model.modules() if isinstance(module, AttentionLayerBase))
    within_stack -= {id(module) for mixer in mixers for module in mixer.modules()}
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, ColumnParallelLinear | RowParallelLinear)
        if is_linear and id(layer) in within_stack and type(layer).forward in _PLAIN_FORWARDS:
            weight = getattr(layer, "weight", None)  # a packed one is elsewhere
            if weight is None or weight.numel():
                yield name, layer


def _modules_in(model: Any, owner: nn.Module, name: str, rows: list[Span]) -> dict[str, dict[int, Span]]:
    """Gives the checkpoint's modules that one layer holds. For each, its projections and their rows within it."""
    names = model.packed_modules_mapping.get(name, [name])
    if len(names) == 1:
        whole = sum(span.whole for span in rows)
        firsts = (sum(span.whole for span in rows[:index]) for index in range(len(rows)))
        spans = (Span(first + span.start, span.length, whole) for first, span in zip(firsts, rows, strict=True))
        return {names[0]: dict(enumerate(spans))}
    if len(names) != len(rows):
        return {}
    modules = {module: {index: rows[index]} for index, module in enumerate(names)}
    if len(names) == 3 and vllm_version.has_keys_for_values(owner, name):
        modules[names[1]] |= modules.pop(names[2])
    if len(names) == 3 and any(hasattr(module, "permute_qk_weight_for_rotary") for module in model.modules()):
        return {names[2]: modules[names[2]]}  # its loader has reordered the others
    return modules


def _renaming(model: nn.Module, targets: Collection[str]) -> Callable[[str], str]:
    """The modules around a stack depend on the class that an adapter was trained in: with a tower or head, or not."""
    by_vllm = _vllms_renaming(model)
    by_inner_name = {_WRAPPERS.sub("", target): target for target in targets}

    def rename(module: str) -> str:
        renamed = by_vllm(module)
        return renamed if renamed in targets else by_inner_name.get(_WRAPPERS.sub("", renamed), renamed)

    return rename


def _vllms_renaming(model: nn.Module) -> Callable[[str], str]:
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    if mapper is None:
        return str
    mapper = vllm_version.renaming_only(mapper)
    return lambda module: next(iter(mapper.apply_list([f"{module}.weight"])), module).removesuffix(".weight")
