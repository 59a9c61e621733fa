"""Puts embeddings that a request has brought in the place of its tokens'.

Those of a step go to the top of one table, in one upload. The step buffer gives each token its place there, or 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.model.compiled import CompiledModel, Embedded
from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.part import Part, StepReader, StepWriter
from vllm_gaudi.step.types import Batch

_GIVEN = "given_embeddings"  # [tokens, hidden]
_IS_GIVEN = "is_given"  # [tokens]


class RequestEmbeddings(NamedTuple):
    positions: np.ndarray  # ascending
    embeddings: Tensor  # on the host, one for each of those


class GivenPlaces(NamedTuple):
    places: Column  # from 1 on


GIVEN_PLACES = Section(GivenPlaces)


class GivenEmbeddings(Part):
    sections = (GIVEN_PLACES,)

    def __init__(self, most_tokens: int, width: int, dtype: torch.dtype, device: Device) -> None:
        self._table = torch.zeros(most_tokens, width, dtype=dtype, device=device.type)
        self._of_step: list[Tensor] = []

    def write(self, step: StepWriter) -> None:
        places = np.zeros(step.batch.num_tokens, np.int32)
        count = 0
        for run in step.prompt_runs:
            if given := step.requests[run.row].attached(RequestEmbeddings):
                own, token_indexes = run.overlap(given.positions)
                places[token_indexes] = 1 + count + np.arange(len(token_indexes))
                count += len(token_indexes)
                self._of_step.append(given.embeddings[own])
        step.records[GIVEN_PLACES] = GivenPlaces(places)

    def before_model(self, batch: Batch) -> None:
        if self._of_step:
            rows = torch.cat(self._of_step)
            self._of_step.clear()
            self._table[: len(rows)].copy_(rows, non_blocking=True)

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        places = step.read(GIVEN_PLACES).places
        return {_GIVEN: self._table.index_select(0, (places - 1).clamp(min=0)), _IS_GIVEN: places > 0}


@dataclass(frozen=True, kw_only=True)
class ModelWithGivenEmbeddings(CompiledModel):
    plain: CompiledModel

    def embed(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Embedded:
        embeddings, *others = self.plain.embed(ids, inputs)
        return torch.where(inputs[_IS_GIVEN][:, None], inputs[_GIVEN], embeddings), *others

    def call(self, positions: Tensor, embeddings: Tensor, layer_inputs: Sequence[Tensor]) -> Any:
        return self.plain.call(positions, embeddings, layer_inputs)
