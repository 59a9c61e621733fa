"""Cuts a model in transformers' own code between two layers, for a pipeline.

vLLM runs the stack's whole forward in every stage. So each would repeat what that does before and after its layers,
such as scaling the embeddings, adding positions, or a norm that has no weights.
"""

from collections.abc import Sequence

from torch import Tensor, nn
from vllm.sequence import IntermediateTensors

Arguments = tuple[object, ...]
Keywords = dict[str, object]


class _Carrier:
    """Takes the states past the code that lies between the model's edge and a layer."""

    def __init__(self) -> None:
        self._states: list[Tensor] = []

    def take_from_model(self, model: nn.Module, args: object, kwargs: dict[str, IntermediateTensors]) -> None:
        self._states[:] = [kwargs["intermediate_tensors"]["hidden_states"][None]]

    def give_to_layer(self, layer: nn.Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        if args:
            return (self._states.pop(), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": self._states.pop()}

    def take_from_layer(self, layer: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
        self._states[:] = [output if isinstance(output, Tensor) else output[0]]

    def give_to_model(self, model: nn.Module, args: object, output: object) -> IntermediateTensors:
        return IntermediateTensors({"hidden_states": self._states.pop()[0]})


def cut_between_layers(model: nn.Module, layers: Sequence[nn.Module], is_first: bool, is_last: bool) -> None:
    """`layers` are this stage's own."""
    carrier = _Carrier()
    if not is_first:
        model.register_forward_pre_hook(carrier.take_from_model, with_kwargs=True)
        layers[0].register_forward_pre_hook(carrier.give_to_layer, with_kwargs=True)
    if not is_last:
        layers[-1].register_forward_hook(carrier.take_from_layer)
        model.register_forward_hook(carrier.give_to_model)
