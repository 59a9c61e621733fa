"""Has the data-parallel replicas of an MoE model share its experts."""

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.features.replicas.exchange import Agreement, ExpertExchange
from vllm_gaudi.plugin.adopt.moe import moe_layers
from vllm_gaudi.plugin.compat.settled import dtype_of, present
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.step.shapes import Shape


class Replicas(Feature):
    experts: ExpertExchange

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._layers = moe_layers(setup.model)
        self._sizes = {(layer.moe_config.hidden_dim, layer.gating.routing.top_k) for layer in self._layers}
        refuse_any(
            {
                "data parallel with MoE layers of several sizes, or none of vLLM's": len(self._sizes) != 1,
                "data parallel with a drafter that has experts": setup.draft_model and moe_layers(setup.draft_model),
            }
        )

    def build(self, assembly: Assembly) -> None:
        group = get_dp_group()
        buckets = assembly.cache.buckets
        agreement = Agreement(group.cpu_group)
        assembly.parts.append(agreement)
        ((size, top_k),) = self._sizes
        like = (size, top_k, dtype_of(self.setup.config.model_config))
        layers = [present(layer.apart) for layer in self._layers]
        self.experts = ExpertExchange(layers, like, agreement, group.device_group, buckets, self.setup.compiler)

    def after_warm_up(self, runner: Runner, shape: Shape) -> None:
        """Each replica has warmed up by itself so far."""
        with torch.inference_mode():
            self.experts.warm_up(every_size=runner.device.compiles_per_shape)

    @torch.inference_mode()
    def serve_others(self) -> None:
        self.experts.serve_others()
