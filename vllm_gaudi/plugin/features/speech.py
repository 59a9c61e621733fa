"""Serves a model that transcribes speech."""

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_gaudi.compile.compiler import share
from vllm_gaudi.features.speech.attention import CardCrossAttention, CpuCrossAttention
from vllm_gaudi.features.speech.clips import ROW_FLAGS, Clip, Clips
from vllm_gaudi.features.speech.layer import cross_layers
from vllm_gaudi.model.compiled import CompiledEncoder
from vllm_gaudi.model.regions import decoder_layers
from vllm_gaudi.plugin.adopt.tower_attention import holds_tower_attention
from vllm_gaudi.plugin.compat.settled import dtype_of, of_type, present
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.plugin.platform.speech import FEATURES, clip_shape, transcribes
from vllm_gaudi.step.types import Request


class Speech(Feature):
    doing = "making room for each sequence's clip"
    memory_advice = ROW_FLAGS

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return transcribes(config.model_config)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        device = setup.compiler.device
        self._layers = cross_layers(setup.model)
        self._rows = setup.config.scheduler_config.max_num_seqs
        states = setup.config.model_config.hf_config.max_source_positions
        for layer in self._layers:
            spec = layer.spec
            shape = (self._rows + 1, spec.heads, states, spec.head_size)
            layer.keys, layer.values = (torch.zeros(shape, dtype=spec.dtype, device=device.type) for _ in range(2))
            share(layer.keys, layer.values)
        if device.compiles_per_shape:
            for block in decoder_layers(setup.model, holds_tower_attention):
                block.forward = setup.compiler.compile(block.forward)

    def build(self, assembly: Assembly) -> None:
        compiler = self.setup.compiler
        model_config = self.setup.config.model_config
        first = self._layers[0]
        attention: CardCrossAttention | CpuCrossAttention
        if compiler.device.compiles_per_shape:
            attention = CardCrossAttention(first, assembly.cache.buckets, compiler)
        else:
            attention = CpuCrossAttention(first.spec)
        for layer in self._layers:
            layer.opaque = attention
        silence = Clip(torch.zeros(clip_shape(model_config), dtype=dtype_of(model_config)))
        assembly.parts += [Clips(self._encode, self._layers, silence, self._rows, compiler), attention]
        plain = assembly.model
        assembly.model = CompiledEncoder(plain.module, plain.first_layers, plain.final_states)

    def attach(self, request: Request, arrival: Arrival) -> Request:
        (audio,) = arrival.mm_features
        return request.with_attached(Clip(of_type(present(audio.data)[FEATURES].data, Tensor)))

    def _encode(self, features: Tensor) -> Tensor:
        (states,) = self.setup.model.embed_multimodal(**{FEATURES: features[None]})  # type: ignore[operator]
        return states
