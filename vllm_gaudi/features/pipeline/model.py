"""Defines a model's share of the layers, as one rank of a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from vllm_gaudi.features.pipeline.link import PipelineLink
from vllm_gaudi.model.compiled import CompiledModel, Embedded


@dataclass(frozen=True, kw_only=True)
class PipelineModel(CompiledModel):
    """A later rank takes the states that are handed to it in place of embeddings, and an earlier one gives its own."""

    whole: CompiledModel  # as it would begin a step without a pipeline
    handed_over: Mapping[str, Tensor]  # one token's, by name
    bundle: Callable[[dict[str, Tensor]], object]  # makes of them what the model takes
    link: PipelineLink
    is_first: bool  # the link changes with each step, so a graph that read it could not be replayed

    def embed(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Embedded:
        if self.is_first:
            return self.whole.embed(ids, inputs)
        first, *others = (each.new_zeros(ids.shape[0], *each.shape[1:]) for each in self.handed_over.values())
        return first, None, *others

    def run(
        self, positions: Tensor, embeddings: Tensor, layer_inputs: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.is_first:
            result = self.whole.call(positions, embeddings, layer_inputs)
        else:
            self.link.receive_states((embeddings, *layer_inputs))
            received = self.bundle(dict(zip(self.handed_over, (embeddings, *layer_inputs), strict=True)))
            result = self.module(input_ids=None, positions=positions, inputs_embeds=None, intermediate_tensors=received)
        if self.link.is_last:
            return self.final_states(result), ()
        made = [result[name].to(each.dtype) for name, each in self.handed_over.items()]
        self.link.send_states(made)
        return made[0], tuple(made[1:])
