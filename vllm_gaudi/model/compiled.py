"""Defines the model as the forward stage sees it. A feature may give a subclass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vllm_gaudi.model.final_states import FinalStates
from vllm_gaudi.model.layer_inputs import LayerInputs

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
