"""Stage 1: a scheduler's plan becomes one flat token batch, padded to a bucket, in one upload."""

from collections.abc import Callable

import numpy as np

from vllm_gaudi.cache.paged import PagedCache
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.step.layout import Samples, Tokens
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import Batch, FlatBatch, Run, StepPlan


class Prepare:
    """The only stage that admits and releases requests."""

    def __init__(self, rows: Rows, cache: PagedCache) -> None:
        self.rows = rows
        self.cache = cache
        self.enlarge: Callable[[Shape], Shape] | None = None  # while not every shape is compiled: gives one that is

    def __call__(self, plan: StepPlan, warm_up_shape: Shape | None = None) -> Batch | None:
        """None if nothing runs. A step is padded to `warm_up_shape`, and a card's attention then gets padding alone."""
        self._apply(plan)
        if not plan.request_ids:
            return None

        rows, starts, lengths = self._singles_first(plan)
        num_singles = plan.num_scheduled_tokens.count(1)
        last_tokens = lengths.cumsum() - 1
        ends = starts + lengths
        admitted_lengths = self.rows.admitted_length[rows]
        from_host = ends <= admitted_lengths
        from_device = (starts == self.rows.last_token_position[rows]) & (lengths == 1)
        assert (from_host | from_device).all(), "the plan holds a token that neither the host nor the device has"

        prompt_runs = [
            Run(int(rows[i]), int(last_tokens[i] - lengths[i] + 1), int(starts[i]), int(lengths[i]))
            for i in from_host.nonzero()[0]
        ]
        samples = ends >= admitted_lengths
        sampling_rows = rows[samples]
        sampled_positions = ends[samples]
        self.rows.last_token_position[sampling_rows] = sampled_positions
        flat = FlatBatch(
            single_rows=rows[:num_singles],
            single_positions=starts[:num_singles],
            chunks=[run for run in prompt_runs if run.length > 1],
            num_tokens=sum(plan.num_scheduled_tokens),
            num_samples=len(sampling_rows),
        )

        smallest, cache_records, host_attention = self.cache.plan(flat)
        shape = warm_up_shape or (self.enlarge(smallest) if self.enlarge else smallest)
        records = self.cache.layout.pack(
            shape,
            Samples(last_tokens[samples], sampling_rows, sampled_positions - 1),
            self._tokens(flat, prompt_runs),
            () if warm_up_shape else cache_records,
        )
        requests = self.rows.requests
        return Batch(
            shape=shape,
            buffer=self.cache.device.upload_padded(records, self.cache.layout.capacity),
            host_attention=host_attention,
            num_tokens=flat.num_tokens,
            sampling=[requests[row] for row in sampling_rows.tolist()],
            sampling_rows=sampling_rows,
            prefilling=[requests[run.row].id for run in prompt_runs if run.end < len(requests[run.row].token_ids)],
            prompt_runs=prompt_runs,
        )

    def _apply(self, plan: StepPlan) -> None:
        for request_id in plan.released:
            self.rows.release(request_id)
        for request in plan.admitted:
            self.rows.admit(request)
        for request_id, by_group in plan.new_blocks.items():
            for table, pages in zip(self.cache.block_tables, by_group, strict=True):
                table.extend(self.rows.by_request_id[request_id], pages)

    def _singles_first(self, plan: StepPlan) -> np.ndarray:
        """[3, requests]: rows, first positions and lengths, in the order of the flat batch."""
        rows = list(map(self.rows.by_request_id.__getitem__, plan.request_ids))
        scheduled = np.array((rows, plan.num_computed_tokens, plan.num_scheduled_tokens))
        assert min(plan.num_scheduled_tokens) > 0, "the plan holds a request without tokens"
        if max(plan.num_scheduled_tokens) == 1:
            return scheduled
        return scheduled[:, np.argsort(scheduled[2] > 1, kind="stable")]

    def _tokens(self, flat: FlatBatch, prompt_runs: list[Run]) -> Tokens:
        """Single tokens name their row, unless they are among the `prompt_runs`, whose ids the host has."""
        slot_mapping = self.cache.block_tables[0].slot_mapping
        singles = Tokens(
            ~flat.single_rows, flat.single_positions, slot_mapping(flat.single_rows, flat.single_positions)
        )
        if not prompt_runs:
            return singles
        columns = np.empty((3, flat.num_tokens), np.int32)
        columns[:, : len(flat.single_rows)] = singles
        for run in prompt_runs:
            positions = np.arange(run.start, run.end)
            ids = self.rows.requests[run.row].token_ids[run.start : run.end]
            own = Tokens(ids, positions, slot_mapping(run.row, positions))
            columns[:, run.first_token : run.first_token + run.length] = own
        return Tokens(*columns)
