"""Models that give each layer an input of its own, looked up by token id.

Their `forward` would make these op by op, or drop them when it gets embeddings, and hand each layer a slice, which on a
card is a recipe for each layer. So they are made with the embeddings, each as a tensor of its own.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class ByLayer:
    """Stands for a tensor [tokens, layers, size], of which only `[:, layer, :]` is taken."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, index: tuple[slice, int, slice]) -> Tensor:
        return self._tensors[index[1]]


class LayerInputs:
    def __init__(self, stack_owner: Any) -> None:
        self._owner = stack_owner
        self._project = type(stack_owner).project_per_layer_inputs
        stack_owner.project_per_layer_inputs = lambda embeddings, made: made

    def __call__(self, ids: Tensor, embeddings: Tensor) -> list[Tensor]:
        """Meant to be traced."""
        together = self._project(self._owner, embeddings, self._owner.get_per_layer_inputs(ids))
        return [each.contiguous() for each in together.unbind(1)]


def has_other_layer_inputs(model: nn.Module) -> bool:
    """Of a form that `LayerInputs` cannot make. Without them the model would run, and be wrong."""
    has_table = any(getattr(module, "embed_tokens_per_layer", None) is not None for module in model.modules())
    return has_table and owner_of_layer_inputs(model) is None


def owner_of_layer_inputs(model: nn.Module) -> nn.Module | None:
    owners = (module for module in model.modules() if hasattr(module, "project_per_layer_inputs"))
    return next((owner for owner in owners if getattr(owner, "hidden_size_per_layer_input", 0)), None)
