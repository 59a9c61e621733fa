"""Finds the regions of an unmodified model and compiles them, by structure and never by name.

The model's own `forward` stays eager and calls the compiled layers, so all like layers share one graph.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.final_states import FinalStates
from vllm_gaudi.model.layer_inputs import LayerInputs, TableInputs, owner_of_layer_inputs
from vllm_gaudi.step.context import current_step

TOKEN_TYPES_INPUT = "token_types"
Embedded = tuple[Any, ...]  # the embeddings; zeros like them, or None; and then any per-layer inputs


@dataclass(frozen=True)
class CompiledModel:
    module: Any  # has vLLM's `embed_input_ids`, `forward` and `compute_logits`
    first_layers: list[nn.Module]  # of each stack
    final_states: FinalStates
    layer_inputs: LayerInputs | None = None

    def embed(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Embedded:
        """Gives the embeddings, zeros like them, and any per-layer inputs. It is traced, with the parts' `inputs`."""
        return self.with_other_inputs(ids, self.module.embed_input_ids(ids), None)

    def with_other_inputs(self, ids: Tensor, embeddings: Tensor, levels: Tensor | None) -> Embedded:
        made = self.layer_inputs.make(ids, embeddings, levels) if self.layer_inputs else ()
        return embeddings, torch.zeros_like(embeddings), *made

    def run(
        self, positions: Tensor, embeddings: Tensor, layer_inputs: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Runs the layers, within a running step.

        Gives the final states, and any that the model was told to keep of inner layers.
        """
        result = self.call(positions, embeddings, layer_inputs)
        hidden, inner_states = result if isinstance(result, tuple) else (result, ())
        return self.final_states(hidden), tuple(inner_states)

    def call(self, positions: Tensor, embeddings: Tensor, layer_inputs: Sequence[Tensor]) -> Any:
        """Gives whatever the model's own `forward` does."""
        arguments = {
            "input_ids": None,
            "positions": positions,
            "intermediate_tensors": None,
            "inputs_embeds": embeddings,
        }
        if self.layer_inputs:
            return self.layer_inputs.call(self.module, layer_inputs, **arguments)
        return self.module(**arguments)


class CompiledEncoder(CompiledModel):
    """An encoder embeds its ids itself, with their positions and token types. So does a decoder of speech."""

    def embed(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Embedded:
        if TOKEN_TYPES_INPUT in inputs:
            return ids.int(), None, inputs[TOKEN_TYPES_INPUT].clone()
        return ids.int(), None

    def run(
        self, positions: Tensor, embeddings: Tensor, layer_inputs: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        types = {"token_type_ids": layer_inputs[0]} if layer_inputs else {}
        hidden = self.module(input_ids=embeddings, positions=positions, intermediate_tensors=None, **types)
        return self.final_states(hidden), ()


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
