"""Flattens a step's tokens under speculation.

Each decoding request gets a token and all its drafts, and all that the host knows is a chunk.

The plan takes the drafts of the step in flight as accepted. So a true position is at most that many before the plan's.
"""

import numpy as np

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.features.speculation.progress import Progress
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.runner.tokens import TokenSource
from vllm_gaudi.step.layout import DRAFT_SAMPLES, NEAR_BLOCKS, TOKENS, Contents, DraftSamples, Tokens
from vllm_gaudi.step.part import StepWriter
from vllm_gaudi.step.types import FlatBatch, Run, Spans, StepPlan


class DraftTokens(TokenSource):
    on_device: Progress

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self.on_device = Progress(cache.layout, cache.device)
        self._block_table = cache.block_tables[0]
        self._limits = cache.buckets.limits
        self._near_blocks = cache.layout.near_blocks

    def flatten(self, plan: StepPlan, known: Rows) -> StepWriter:
        decode_query_len = self._limits.decode_query_len
        scheduled = self._scheduled(plan, known)
        prefilling = scheduled[1] < known.admitted_length[scheduled[0]]
        rows, starts, lengths = scheduled[:, np.argsort(prefilling, kind="stable")]
        count = len(rows) - int(prefilling.sum())
        decoding = np.arange(len(rows)) < count
        ends = starts + lengths
        admitted_lengths = known.admitted_length[rows]
        from_device = (starts <= known.last_token_position[rows]) & (lengths <= decode_query_len)
        is_known = np.where(decoding, from_device, ends <= admitted_lengths)
        assert is_known.all(), "the plan holds a token that neither the host nor the device has"

        sizes = np.where(decoding, decode_query_len, lengths)
        first_tokens = sizes.cumsum() - sizes
        chunks = [Run(*each) for each in np.stack((rows, first_tokens, starts, lengths), axis=1)[count:].tolist()]
        samples = ends >= admitted_lengths
        known.last_token_position[rows[samples]] = ends[samples]
        earliest = np.where(decoding, np.maximum(starts - self._limits.drafts, admitted_lengths), ends - 1)
        sampling = Spans(rows[samples], earliest[samples], ends[samples] - 1)
        drafts = np.where(decoding, lengths - 1, 0)[samples]
        batch = FlatBatch(
            decodes=Spans(*(column[:count] for column in sampling)),
            chunks=chunks,
            num_tokens=int(sizes.sum()),
            num_samples=len(drafts),
            decode_query_len=decode_query_len,
            drafting=self._drafting(sampling),
            snapshots=self._snapshots(plan, known),
        )

        before_drafts = np.where(decoding, first_tokens, first_tokens + lengths - 1)[samples]
        places, which = np.divmod(np.arange(count * decode_query_len), decode_query_len)
        records: Contents = {
            DRAFT_SAMPLES: DraftSamples(before_drafts, sampling.rows, drafts),
            NEAR_BLOCKS: self._block_table.near(sampling.rows, sampling.firsts, self._near_blocks),
            TOKENS: self._with_prompts(Tokens(~rows[places], which, places), chunks, batch.num_tokens, known),
        }
        return StepWriter(batch, known.requests, sampling.rows, chunks, records, drafts)

    def _drafting(self, sampling: Spans) -> Spans | None:
        if not (self._limits.drafts_by_model and len(sampling.rows)):
            return None
        lasts = np.minimum(sampling.lasts + self._limits.drafts, self._block_table.last_positions(sampling.rows))
        return sampling._replace(lasts=lasts)
