"""For the prepare stage: puts a plan's tokens in one row."""

from typing import NamedTuple

import numpy as np

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.step.layout import Contents, Samples, Tokens, TokenTypes
from vllm_gaudi.step.types import FlatBatch, Run, Spans, StepPlan


class Flat(NamedTuple):
    batch: FlatBatch
    samples: Contents  # the buffer's first sections
    tokens: Tokens
    sampling_rows: np.ndarray
    prompt_runs: list[Run]  # the tokens whose ids the host has
    scheduled_drafts: np.ndarray | None = None


class Flattener:
    def __init__(self, rows: Rows, cache: Cache) -> None:
        self._rows = rows
        self._slot_mapping = cache.slot_mapping

    def __call__(self, plan: StepPlan) -> Flat:
        scheduled = self._scheduled(plan)
        if max(plan.num_scheduled_tokens) > 1:
            scheduled = scheduled[:, np.argsort(scheduled[2] > 1, kind="stable")]
        rows, starts, lengths = scheduled
        num_singles = plan.num_scheduled_tokens.count(1)
        last_tokens = lengths.cumsum() - 1
        ends = starts + lengths
        admitted_lengths = self._rows.admitted_length[rows]
        from_host = ends <= admitted_lengths
        from_device = (starts == self._rows.last_token_position[rows]) & (lengths == 1)
        assert (from_host | from_device).all(), "the plan holds a token that neither the host nor the device has"

        prompt_runs = [
            Run(int(rows[i]), int(last_tokens[i] - lengths[i] + 1), int(starts[i]), int(lengths[i]))
            for i in from_host.nonzero()[0]
        ]
        samples = ends >= admitted_lengths
        sampling_rows = rows[samples]
        sampled_positions = ends[samples]
        self._rows.last_token_position[sampling_rows] = sampled_positions
        single_rows = rows[:num_singles]
        positions = starts[:num_singles]
        batch = FlatBatch(
            singles=Spans(single_rows, positions, positions),
            chunks=[run for run in prompt_runs if run.length > 1],
            num_tokens=sum(plan.num_scheduled_tokens),
            num_samples=len(sampling_rows),
        )
        singles = Tokens(~single_rows, positions, self._slot_mapping(single_rows, positions))
        return Flat(
            batch,
            [Samples(last_tokens[samples], sampling_rows, sampled_positions - 1)],
            self._with_prompts(singles, prompt_runs, batch.num_tokens),
            sampling_rows,
            prompt_runs,
        )

    def next_ids(self, flat: Flat) -> tuple[np.ndarray, ...]:
        """The last columns of `TokenExtras`, if anything reads them."""
        return ()

    def token_types(self, flat: Flat) -> TokenTypes:
        types = np.zeros(flat.batch.num_tokens, np.int32)
        for run in flat.prompt_runs:
            pooling = self._rows.requests[run.row].pooling
            if pooling and pooling.second_text is not None:
                types[run.first_token : run.first_token + run.length][pooling.second_text :] = 1
        return TokenTypes(types)

    def _scheduled(self, plan: StepPlan) -> np.ndarray:
        """[3, requests]: rows, first positions and lengths."""
        assert min(plan.num_scheduled_tokens) > 0, "the plan holds a request without tokens"
        rows = list(map(self._rows.by_request_id.__getitem__, plan.request_ids))
        return np.array((rows, plan.num_computed_tokens, plan.num_scheduled_tokens))

    def _with_prompts(self, singles: Tokens, prompt_runs: list[Run], num_tokens: int) -> Tokens:
        """Single tokens name their row, unless they are among the `prompt_runs`."""
        if not prompt_runs:
            return singles
        columns = np.empty((3, num_tokens), np.int32)
        columns[:, : len(singles.ids)] = singles
        for run in prompt_runs:
            positions = np.arange(run.start, run.end)
            ids = self._rows.requests[run.row].token_ids[run.start : run.end]
            own = Tokens(ids, positions, self._slot_mapping(run.row, positions))
            columns[:, run.first_token : run.first_token + run.length] = own
        return Tokens(*columns)
