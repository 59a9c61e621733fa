"""Some models give each layer an input of its own: looked up by token id, or from an image's further levels.

Their `forward` would make these op by op, or drop them when it gets embeddings, and hand each layer a slice, which on a
card is a recipe for each layer. So they are made with the embeddings, each as a tensor of its own.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn


class ByLayer:
    """Stands for a tensor [tokens, layers, size], of which only `[:, layer, :]` is taken."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, index: tuple[slice, int, slice]) -> Tensor:
        return self._tensors[index[1]]


class LayerInputs(Protocol):
    def make(self, ids: Tensor, embeddings: Tensor, levels: Tensor | None) -> list[Tensor]:
        """`levels` is what an image's embeddings have beyond the model's width; zeros for text. It is traced."""

    def call(self, model: nn.Module, made: Sequence[Tensor], **arguments: object) -> Any:
        """Runs the model on what `make` gave."""


class TableInputs:
    def __init__(self, stack_owner: Any) -> None:
        self._owner = stack_owner
        self._project = type(stack_owner).project_per_layer_inputs
        stack_owner.project_per_layer_inputs = lambda embeddings, made: made

    def make(self, ids: Tensor, embeddings: Tensor, levels: Tensor | None) -> list[Tensor]:
        together = self._project(self._owner, embeddings, self._owner.get_per_layer_inputs(ids))
        return [each.contiguous() for each in together.unbind(1)]

    def call(self, model: nn.Module, made: Sequence[Tensor], **arguments: object) -> Any:
        return model(**arguments, per_layer_inputs=ByLayer(made))


class Deepstack:
    """Each level is added to the result of one of the first layers."""

    def __init__(self, stack_owner: nn.Module) -> None:
        self._owner = stack_owner

    def make(self, ids: Tensor, embeddings: Tensor, levels: Tensor | None) -> list[Tensor]:
        assert levels is not None
        return [level.contiguous() for level in levels.split(embeddings.shape[1], dim=1)]

    def call(self, model: nn.Module, made: Sequence[Tensor], **arguments: object) -> Any:
        by_name = {f"deepstack_input_embeds_{index}": level for index, level in enumerate(made)}
        return self._owner(**arguments, deepstack_input_embeds=by_name)


def owner_of_deepstack(model: nn.Module) -> nn.Module | None:
    def takes_levels(module: nn.Module) -> bool:
        return "deepstack_input_embeds" in inspect.signature(type(module).forward).parameters

    return next(filter(takes_levels, model.modules()), None)


def has_other_layer_inputs(model: nn.Module) -> bool:
    """Says whether the model has some of a form that `TableInputs` cannot make.

    Without them the model would run, and be wrong.
    """
    has_table = any(getattr(module, "embed_tokens_per_layer", None) is not None for module in model.modules())
    return has_table and owner_of_layer_inputs(model) is None


def owner_of_layer_inputs(model: nn.Module) -> nn.Module | None:
    owners = (module for module in model.modules() if hasattr(module, "project_per_layer_inputs"))
    return next((owner for owner in owners if getattr(owner, "hidden_size_per_layer_input", 0)), None)
