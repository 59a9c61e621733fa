"""Says where a step's tokens come from: those of a prompt from the host, and all later ones from the device."""

from typing import Protocol

import numpy as np
from torch import Tensor

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.step.layout import SAMPLES, TOKENS, Contents, Samples, Tokens
from vllm_gaudi.step.part import StepWriter
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.types import FlatBatch, Run, SnapshotUse, Spans, StepPlan


class TokensOnDevice(Protocol):
    """Holds what only the device knows of each row. Only the head writes to it."""

    def resolve(self, buffer: Tensor, records: Tensor) -> Tokens:
        """Reads the flat batch, and fills in what the host could not know. It is traced."""


class TokenSource:
    on_device: TokensOnDevice

    def __init__(self, cache: Cache) -> None:
        self._slot_mapping = cache.slot_mapping

    def flatten(self, plan: StepPlan, known: Rows) -> StepWriter:
        """Puts the plan's tokens in one row, and writes the sections of the tokens and the samples."""
        raise NotImplementedError

    def _scheduled(self, plan: StepPlan, known: Rows) -> np.ndarray:
        """Gives the rows, first positions and lengths, as [3, requests]."""
        assert min(plan.num_scheduled_tokens) > 0, "the plan holds a request without tokens"
        rows = list(map(known.by_request_id.__getitem__, plan.request_ids))
        return np.array((rows, plan.num_computed_tokens, plan.num_scheduled_tokens))

    def _snapshots(self, plan: StepPlan, known: Rows) -> dict[int, SnapshotUse]:
        return {known.by_request_id[request_id]: use for request_id, use in plan.snapshots.items()}

    def _with_prompts(self, decodes: Tokens, prompt_runs: list[Run], num_tokens: int, known: Rows) -> Tokens:
        """Single tokens name their row, unless they are among the `prompt_runs`."""
        if not prompt_runs:
            return decodes
        columns = np.empty((3, num_tokens), np.int32)
        columns[:, : len(decodes.ids)] = decodes
        for run in prompt_runs:
            positions = np.arange(run.start, run.end)
            ids = known.requests[run.row].token_ids[run.start : run.end]
            own = Tokens(ids, positions, self._slot_mapping(run.row, positions))
            columns[:, run.first_token : run.first_token + run.length] = own
        return Tokens(*columns)


class PlainTokens(TokenSource):
    """A decoding request has one token in a step, which is its row's last."""

    on_device: LastTokens

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self.on_device = LastTokens(cache.buckets, cache.device)

    def flatten(self, plan: StepPlan, known: Rows) -> StepWriter:
        scheduled = self._scheduled(plan, known)
        snapshots = self._snapshots(plan, known)
        num_decodes = len(plan.request_ids)
        if snapshots or max(plan.num_scheduled_tokens) > 1:
            is_chunk = scheduled[2] > 1
            if snapshots:  # which only a chunk can use
                is_chunk |= np.isin(scheduled[0], list(snapshots))
            scheduled = scheduled[:, np.argsort(is_chunk, kind="stable")]
            num_decodes -= int(is_chunk.sum())
        rows, starts, lengths = scheduled
        last_tokens = lengths.cumsum() - 1
        ends = starts + lengths
        admitted_lengths = known.admitted_length[rows]
        from_host = ends <= admitted_lengths
        from_device = (starts == known.last_token_position[rows]) & (lengths == 1)
        assert (from_host | from_device).all(), "the plan holds a token that neither the host nor the device has"

        prompt_runs = [
            Run(int(rows[i]), int(last_tokens[i] - lengths[i] + 1), int(starts[i]), int(lengths[i]))
            for i in from_host.nonzero()[0]
        ]
        samples = ends >= admitted_lengths
        sampling_rows = rows[samples]
        sampled_positions = ends[samples]
        known.last_token_position[sampling_rows] = sampled_positions
        decode_rows = rows[:num_decodes]
        positions = starts[:num_decodes]
        batch = FlatBatch(
            decodes=Spans(decode_rows, positions, positions),
            chunks=[run for run in prompt_runs if run.first_token >= num_decodes],
            num_tokens=sum(plan.num_scheduled_tokens),
            num_samples=len(sampling_rows),
            snapshots=snapshots,
        )
        decodes = Tokens(~decode_rows, positions, self._slot_mapping(decode_rows, positions))
        records: Contents = {
            SAMPLES: Samples(last_tokens[samples], sampling_rows, sampled_positions - 1),
            TOKENS: self._with_prompts(decodes, prompt_runs, batch.num_tokens, known),
        }
        return StepWriter(batch, known.requests, sampling_rows, prompt_runs, records)
