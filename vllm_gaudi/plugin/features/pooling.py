"""Implements embedding models and rerankers."""

import inspect
from typing import cast

from vllm.config import VllmConfig
from vllm.model_executor.layers.pooler import Pooler as VllmsPooler
from vllm.pooling_params import PoolingParams

from vllm_gaudi.cache.encoder.layer import encoder_layers
from vllm_gaudi.features.pooling.pooler import Pooler
from vllm_gaudi.features.pooling.token_types import SecondTexts
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.plugin.features.host_pooler import HostPooler
from vllm_gaudi.plugin.platform.images import takes_media
from vllm_gaudi.step.types import Request


class Pooling(Feature):
    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.model_config.runner_type == "pooling"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._is_encoder = bool(encoder_layers(setup.model))
        self.on_host = HostPooler(cast(VllmsPooler, setup.model.pooler), setup.config)
        self.on_host.require_whole_texts(setup.config, self._is_encoder, takes_media(setup.config.model_config))

    def build(self, assembly: Assembly) -> None:
        assembly.head = Pooler(self.on_host.config, assembly.cache.buckets, self.setup.compiler)
        if self._is_encoder and "token_type_ids" in inspect.signature(self.setup.model.forward).parameters:
            assembly.parts.append(SecondTexts())

    def attach(self, request: Request, arrival: Arrival) -> Request:
        return request.with_attached(self.on_host.to_pooling(of_type(arrival.params, PoolingParams)))
