"""Finds the regions of an unmodified model and compiles them, by structure and never by name.

The model's own `forward` stays eager and calls the compiled layers, so all like layers share one graph.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.model.final_states import FinalStates
from vllm_gaudi.model.layer_inputs import TableInputs, owner_of_layer_inputs
from vllm_gaudi.step.context import current_step


class _Stack(NamedTuple):
    """It is a list of modules that hold attention or state. Tables may stand beside it, and a norm may follow it."""

    layers: list[nn.Module]  # without the places kept for a pipeline's other stages
    tables: list[nn.Module]
    final_norm: nn.Module | None


def compile_regions(
    model: nn.Module, compiler: Compiler, holds_attention: Callable[[nn.Module], object], most_tokens: int
) -> CompiledModel:
    final_states = FinalStates(most_tokens, compiler)
    stacks: list[_Stack] = []
    for stack in _find_stacks(model, holds_attention):
        if not any(stack.layers[0] in earlier.layers for earlier in stacks):  # some models list their layers twice
            stacks.append(stack)
    for stack in stacks:
        for layer in stack.layers:
            layer.forward = compiler.compile(layer.forward, current_step)
        for table in stack.tables:
            compile_beside_stack(table, compiler)
        if stack.final_norm is not None:
            final_states.compile_norm(stack.final_norm)
    owner = owner_of_layer_inputs(model)
    layer_inputs = None if owner is None else TableInputs(owner)
    return CompiledModel(model, [stack.layers[0] for stack in stacks], final_states, layer_inputs)


def decoder_layers(model: nn.Module, holds_attention: Callable[[nn.Module], object]) -> list[nn.Module]:
    return [layer for stack in _find_stacks(model, holds_attention) for layer in stack.layers]


def _find_stacks(owner: nn.Module, holds_attention: Callable[[nn.Module], object]) -> Iterator[_Stack]:
    children = list(owner.children())
    for index, child in enumerate(children):
        if isinstance(child, nn.ModuleList) and holds_attention(child):
            tables = [module for module in children if _is_table(module)]
            later_norms = [module for module in children[index + 1 :] if _is_norm(module)]
            layers = [layer for layer in child if not isinstance(layer, nn.Identity)]
            yield _Stack(layers, tables, later_norms[-1] if later_norms else None)
        else:
            yield from _find_stacks(child, holds_attention)


def compile_beside_stack(module: nn.Module, compiler: Compiler) -> None:
    plain = module.forward
    compiled = compiler.compile(plain)

    def forward(*args: object, **kwargs: object) -> object:  # a layer may call it too, from within its own graph
        return (plain if torch.compiler.is_compiling() else compiled)(*args, **kwargs)

    module.forward = forward


def _is_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 1


def _is_table(module: nn.Module) -> bool:
    """It computes from buffers alone, as a rotary layer does that serves the whole stack."""
    return any(True for _ in module.buffers()) and not any(True for _ in module.parameters())
