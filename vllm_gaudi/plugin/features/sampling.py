"""Implements generating text."""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams

from vllm_gaudi.cache.encoder.layer import encoder_layers
from vllm_gaudi.errors import unsupported
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.plugin.features.sampler_config import sampler_config
from vllm_gaudi.plugin.frontend.request_options import to_options
from vllm_gaudi.runner.tokens import PlainTokens
from vllm_gaudi.sampling.sampler import PlainSampler
from vllm_gaudi.step.types import Request


class Sampling(Feature):
    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.model_config.runner_type != "pooling"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if encoder_layers(setup.model):
            raise unsupported("generating with attention that is not causal")
        self._vocabulary = setup.config.model_config.get_vocab_size()

    def build(self, assembly: Assembly) -> None:
        if assembly.head is not None:
            return
        assert isinstance(assembly.tokens, PlainTokens), "another source of tokens needs its own head"
        assembly.head = PlainSampler(
            assembly.logits_at(),
            assembly.tokens.on_device,
            assembly.cache.buckets,
            sampler_config(self.setup.config),
            self.setup.compiler,
        )

    def attach(self, request: Request, arrival: Arrival) -> Request:
        return replace(request, options=to_options(of_type(arrival.params, SamplingParams), self._vocabulary))
