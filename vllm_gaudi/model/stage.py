"""A model's share of the layers, as one stage of a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_gaudi.model.regions import IDS_ALONE, CompiledModel, Given


@dataclass(frozen=True, kw_only=True)
class CompiledStage(CompiledModel):
    """A later stage takes the states that are handed to it in place of embeddings, and an earlier one gives its own."""

    handed_over: Mapping[str, Tensor]  # one token's, by name
    bundle: Callable[[dict[str, Tensor]], Any]  # makes of them what the model takes
    is_first: bool
    is_last: bool

    def embed(self, ids: Tensor, given: Given = IDS_ALONE) -> tuple[Any, ...]:
        if self.is_first:
            return super().embed(ids, given)
        first, *others = (each.new_zeros(ids.shape[0], *each.shape[1:]) for each in self.handed_over.values())
        return first, None, *others

    def run(
        self, positions: Tensor, embeddings: Tensor, layer_inputs: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.is_first:
            inputs = {"inputs_embeds": embeddings, "intermediate_tensors": None}
        else:
            received = dict(zip(self.handed_over, (embeddings, *layer_inputs), strict=True))
            inputs = {"inputs_embeds": None, "intermediate_tensors": self.bundle(received)}
        result = self.module(input_ids=None, positions=positions, **inputs)
        if self.is_last:
            return self.final_states(result), ()
        first, *others = (result[name].to(each.dtype) for name, each in self.handed_over.items())
        return first, tuple(others)
