"""Serves `--enable-prompt-embeds`."""

from dataclasses import replace

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.features.embeddings import GivenEmbeddings, ModelWithGivenEmbeddings, RequestEmbeddings
from vllm_gaudi.model.layer_inputs import TableInputs
from vllm_gaudi.plugin.compat.settled import dtype_of
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Assembly, Feature
from vllm_gaudi.step.types import Request


class PromptEmbeddings(Feature):
    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.model_config.enable_prompt_embeds

    def build(self, assembly: Assembly) -> None:
        if not get_pp_group().is_first_rank:  # the last one's sampler still needs what `attach` does
            return
        plain = assembly.model
        by_token = isinstance(plain.layer_inputs, TableInputs)
        refuse_any({"prompt embeddings where each layer looks the token up too (--enable-prompt-embeds)": by_token})
        model = self.setup.config.model_config
        sizes = (assembly.cache.buckets.most_tokens, model.get_inputs_embeds_size())
        assembly.parts.append(GivenEmbeddings(*sizes, dtype_of(model), self.setup.compiler.device))
        assembly.model = ModelWithGivenEmbeddings(
            plain.module, plain.first_layers, plain.final_states, plain.layer_inputs, plain=plain
        )

    def attach(self, request: Request, arrival: Arrival) -> Request:
        if arrival.embeddings is None:
            return request
        first, embeddings, is_token = arrival.embeddings
        without_token = np.flatnonzero(np.logical_not(is_token or [False] * request.prompt_length))
        token_ids = request.token_ids.copy()
        token_ids[without_token] = 0  # a placeholder may have no embedding
        request = replace(request, token_ids=token_ids, without_token=without_token)
        given = without_token[without_token >= first]
        return request.with_attached(RequestEmbeddings(given, embeddings[given - first]))
