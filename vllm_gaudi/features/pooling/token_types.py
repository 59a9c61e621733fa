"""Tells an encoder which tokens belong to the second text of a pair."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.features.pooling.config import PoolingRequest
from vllm_gaudi.model.compiled import TOKEN_TYPES_INPUT
from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.part import Part, StepReader, StepWriter


class TokenTypes(NamedTuple):
    types: Column  # 1 in the second text


TOKEN_TYPES = Section(TokenTypes)


class SecondTexts(Part):
    sections = (TOKEN_TYPES,)

    def write(self, step: StepWriter) -> None:
        types = np.zeros(step.batch.num_tokens, np.int32)
        for run in step.prompt_runs:
            asked = step.requests[run.row].attached(PoolingRequest)
            if asked:
                types[run.first_token : run.first_token + run.length][asked.second_text] = 1
        step.records[TOKEN_TYPES] = TokenTypes(types)

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        return {TOKEN_TYPES_INPUT: step.read(TOKEN_TYPES).types}
