"""Reduces each finished text to one vector on the device, and starts the copy of what the host needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Download
from vllm_gaudi.features.pooling.config import PoolingConfig, PoolingRequest, Reduction
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.head import Head, Pending
from vllm_gaudi.step.layout import SAMPLES
from vllm_gaudi.step.types import GrammarMask, Hidden, Request, StepResult


class Stretch(NamedTuple):
    """Holds some rows of final states on their way to the host."""

    download: Download
    rows: slice


@dataclass(frozen=True, kw_only=True)
class Pooled(Pending):
    states: Sequence[Sequence[Stretch]]  # for each request: its one vector, or its chunks
    config: PoolingConfig

    def wait(self, request_ids: list[str]) -> StepResult:
        states = [
            torch.cat([download.wait_for_tensor()[rows] for download, rows in stretches]) for stretches in self.states
        ]
        results = self.config.head(self.requests, states) if states else []
        return StepResult(request_ids, [], pooled=[*results, *[None] * len(self.prefilling)])


class Pooler(Head):
    def __init__(self, config: PoolingConfig, buckets: Buckets, compiler: Compiler) -> None:
        super().__init__(config.vocabulary)
        self.config = config
        self._spare_row = buckets.spare_row
        self._device = compiler.device
        self._index_range = compiler.index_range
        self._chunks: dict[int, list[Stretch]] = {}  # by row, of those that want every token
        self._sum = compiler.compile(self._sum_texts)
        self._reduce = compiler.compile(self._reduce_texts)

    def admit(self, row: int, request: Request) -> None:
        asked = request.attached(PoolingRequest)
        if asked and asked.of_every_token:
            self._chunks[row] = []

    def release(self, row: int) -> None:
        self._chunks.pop(row, None)

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None) -> Pooled:
        batch = hidden.batch
        if whole := [run for run in batch.prompt_runs if run.row in self._chunks]:
            download = self._device.download(hidden.states[: batch.shape.tokens])
            for run in whole:
                self._chunks[run.row].append(Stretch(download, slice(run.first_token, run.first_token + run.length)))

        rows = batch.sampling_rows.tolist()
        states = [self._chunks.pop(row, []) for row in rows]
        vectors = self._vectors(hidden)
        if vectors is not None and not all(states):
            download = self._device.download(vectors)
            states = [chunks or [Stretch(download, slice(index, index + 1))] for index, chunks in enumerate(states)]
        return Pooled(batch.sampling, batch.prefilling, states=states, config=self.config)

    def _vectors(self, hidden: Hidden) -> Tensor | None:
        states = hidden.states
        if self.config.reduction is Reduction.MEAN:
            assert hidden.step is not None
            states = self._sum(states, hidden.step.token_range, hidden.step.positions)
        samples = hidden.batch.shape.samples
        if not (samples and self.config.reduction):
            return None
        return self._reduce(states, hidden.batch.buffer, self._index_range(samples, "samples"))

    # What follows is traced.

    def _sum_texts(self, states: Tensor, token_range: Tensor, positions: Tensor) -> Tensor:
        """Sums each text's states, in the order of the samples.

        Each token of padding is at position 0, and so counts as a further text.
        """
        texts = ((positions == 0).int().cumsum(0) - 1).clamp(0, self._spare_row)
        sums = states.new_zeros(self._spare_row + 1, states.shape[1], dtype=torch.float32)
        return sums.index_add(0, texts, states.index_select(0, token_range).float())

    def _reduce_texts(self, states: Tensor, buffer: Tensor, sample_range: Tensor) -> Tensor:
        last_tokens, _, last_positions = SAMPLES.read(buffer, sample_range)
        if self.config.reduction is Reduction.MEAN:
            return states.index_select(0, sample_range) / (last_positions[:, None] + 1)
        chosen = last_tokens if self.config.reduction is Reduction.LAST else last_tokens - last_positions
        return states.index_select(0, chosen).float()
