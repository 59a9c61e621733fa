"""Makes a worker's model one rank of a pipeline."""

import functools
from datetime import timedelta
from typing import Any, cast

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.features.pipeline.link import PipelineLink
from vllm_gaudi.features.pipeline.model import PipelineModel
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.model.layer_inputs import TableInputs
from vllm_gaudi.model.regions import decoder_layers
from vllm_gaudi.plugin.adopt.transformers_backend import is_transformers_code
from vllm_gaudi.plugin.adopt.transformers_stage import cut_between_layers
from vllm_gaudi.plugin.features.feature import Assembly, Feature
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import run_across_ranks
from vllm_gaudi.runner.tokens import PlainTokens
from vllm_gaudi.step.head import Head
from vllm_gaudi.step.shapes import Shape


class Pipeline(Feature):
    link: PipelineLink

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.parallel_config.pipeline_parallel_size > 1

    def build(self, assembly: Assembly) -> None:
        assert isinstance(assembly.tokens, PlainTokens), "a pipeline has no drafts"
        group = get_pp_group()
        token_group = self._group_of_ends(group.ranks)
        self.link = PipelineLink(
            group.device_group, token_group, group.ranks, group.rank_in_group, assembly.tokens.on_device
        )
        assembly.parts.append(self.link)
        assembly.model = self._own_share(assembly.model)
        if not self.link.is_last:
            assembly.head = Head(self.setup.config.model_config.get_vocab_size())

    def _group_of_ends(self, ranks: list[int]) -> torch.distributed.ProcessGroup:
        """A card's first transfer in a group waits for all its members, so the middle stages must not be among them.

        Each rank must take part in making the groups of all pipelines.
        """
        parallel = self.setup.config.parallel_config
        width = parallel.tensor_parallel_size
        pipelines = [list(range(first, parallel.world_size, width)) for first in range(width)]
        seconds = parallel.distributed_timeout_seconds
        timeout = timedelta(seconds=seconds) if seconds else None
        groups = [torch.distributed.new_group([each[0], each[-1]], timeout=timeout) for each in pipelines]
        return cast(torch.distributed.ProcessGroup, groups[pipelines.index(ranks)])  # a middle stage never uses it

    def after_warm_up(self, runner: Runner, shape: Shape) -> None:
        """Opens the ranks' connections before a request needs them."""
        run_across_ranks(runner, shape)
        with torch.inference_mode():
            self.link.take_all_tokens()

    def _own_share(self, compiled: CompiledModel) -> PipelineModel:
        refuse_any({"pipeline parallel with per-layer inputs": isinstance(compiled.layer_inputs, TableInputs)})
        link = self.link
        model: Any = compiled.module
        device = torch.device(self.setup.compiler.device.type)
        handed_over = model.make_empty_intermediate_tensors(1, self.setup.config.model_config.dtype, device).tensors
        if is_transformers_code(model):
            cut_between_layers(model, decoder_layers(model, attention_layers), link.is_first, link.is_last)
        if not link.is_last:
            model.register_forward_hook(functools.partial(_fill_in_unused, tuple(handed_over)))
        return PipelineModel(
            model,
            compiled.first_layers if link.is_first else [],  # the others are handed a residual
            compiled.final_states,
            whole=compiled,
            handed_over=handed_over,
            bundle=IntermediateTensors,
            link=link,
            is_first=link.is_first,
        )


def _fill_in_unused(names: tuple[str, ...], model: nn.Module, args: object, result: IntermediateTensors) -> None:
    """A model may declare a residual that it neither gives nor reads. The next rank waits for one all the same."""
    for name in names:
        result.tensors.setdefault(name, result[names[0]])
