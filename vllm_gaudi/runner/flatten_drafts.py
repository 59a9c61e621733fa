"""The same under speculation. Each decoding request gets its full width, and all that the host knows is a chunk.

The plan takes the drafts of the step in flight as accepted. So a true position is at most that many before the plan's.
"""

import numpy as np

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.runner.flatten import Flat, Flattener
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.step.layout import Tokens, Trials
from vllm_gaudi.step.types import FlatBatch, Run, Spans, StepPlan


class DraftFlattener(Flattener):
    def __init__(self, rows: Rows, cache: Cache) -> None:
        super().__init__(rows, cache)
        self._block_table = cache.block_tables[0]
        self._limits = cache.buckets.limits
        self._near_blocks = cache.layout.near_blocks

    def __call__(self, plan: StepPlan) -> Flat:
        width = self._limits.width
        scheduled = self._scheduled(plan)
        prefilling = scheduled[1] < self._rows.admitted_length[scheduled[0]]
        rows, starts, lengths = scheduled[:, np.argsort(prefilling, kind="stable")]
        count = len(rows) - int(prefilling.sum())
        decoding = np.arange(len(rows)) < count
        ends = starts + lengths
        admitted_lengths = self._rows.admitted_length[rows]
        from_device = (starts <= self._rows.last_token_position[rows]) & (lengths <= width)
        is_known = np.where(decoding, from_device, ends <= admitted_lengths)
        assert is_known.all(), "the plan holds a token that neither the host nor the device has"

        sizes = np.where(decoding, width, lengths)
        first_tokens = sizes.cumsum() - sizes
        chunks = [Run(*each) for each in np.stack((rows, first_tokens, starts, lengths), axis=1)[count:].tolist()]
        samples = ends >= admitted_lengths
        self._rows.last_token_position[rows[samples]] = ends[samples]
        earliest = np.where(decoding, np.maximum(starts - self._limits.drafts, admitted_lengths), ends - 1)
        sampling = Spans(rows[samples], earliest[samples], ends[samples] - 1)
        drafts = np.where(decoding, lengths - 1, 0)[samples]
        batch = FlatBatch(
            singles=Spans(*(column[:count] for column in sampling)),
            chunks=chunks,
            num_tokens=int(sizes.sum()),
            num_samples=len(drafts),
            width=width,
            drafting=self._drafting(sampling),
        )

        trials = Trials(np.where(decoding, first_tokens, first_tokens + lengths - 1)[samples], sampling.rows, drafts)
        near = self._block_table.near(sampling.rows, sampling.firsts, self._near_blocks)
        places, which = np.divmod(np.arange(count * width), width)
        tokens = self._with_prompts(Tokens(~rows[places], which, places), chunks, batch.num_tokens)
        return Flat(batch, [trials, near], tokens, sampling.rows, chunks, drafts)

    def _drafting(self, sampling: Spans) -> Spans | None:
        if not (self._limits.drafts_by_model and len(sampling.rows)):
            return None
        lasts = np.minimum(sampling.lasts + self._limits.drafts, self._block_table.last_positions(sampling.rows))
        return sampling._replace(lasts=lasts)

    def next_ids(self, flat: Flat) -> tuple[np.ndarray, ...]:
        next_ids = np.array(flat.tokens.ids)  # a decoding request's are its row already
        picks = np.where(next_ids < 0, flat.tokens.positions, 0)
        for run in flat.prompt_runs:
            known = self._rows.requests[run.row].token_ids[run.start + 1 : run.end + 1]
            own = next_ids[run.first_token : run.first_token + run.length]
            own[-1] = ~run.row
            own[: len(known)] = known
        return next_ids, picks
