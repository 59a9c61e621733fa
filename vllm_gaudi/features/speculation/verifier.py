"""Defines the sampler under speculation.

It picks a token after each draft, and accepts a draft that equals the pick before it.

Every emitted token is thus the target's own pick after the true tokens, whatever the drafter did.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speculation.constraints import ConstraintsAhead
from vllm_gaudi.features.speculation.drafter import Drafter
from vllm_gaudi.features.speculation.progress import Record
from vllm_gaudi.features.speculation.verdicts import LatestDrafts, Verdicts
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.sampler import LogitsAt, Sampler
from vllm_gaudi.step.head import Pending
from vllm_gaudi.step.layout import DRAFT_SAMPLES, Samples
from vllm_gaudi.step.options import Needs, Options
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import Batch, GrammarMask, Hidden

_EVERY_DRAFT_GRAPH = (Options(), Options(temperature=1.0, seed=0), Options(temperature=1.0, top_p=0.9, seed=0))


class Verifier(Sampler):
    _constraints: ConstraintsAhead

    def __init__(self, logits_at: LogitsAt, drafter: Drafter, config: SamplerConfig, compiler: Compiler) -> None:
        buckets = drafter.progress.layout.buckets
        super().__init__(logits_at, ConstraintsAhead(buckets, config, compiler), buckets, config, compiler)
        self._drafter = drafter
        self._progress = drafter.progress
        self.latest_drafts = LatestDrafts()
        self.parts += [drafter, self.latest_drafts]
        self._all_may_accept = {size: self._device.upload(np.ones((size, 1), np.int32)) for size in buckets.rows}
        self._accept = compiler.compile(self._accept_drafts)
        self._keep = compiler.compile(self._keep_emitted)
        self._copy = compiler.compile(self._copy_progress)

    def warmup_options(self, shape: Shape) -> Sequence[Options]:
        if not shape.drafting:
            return super().warmup_options(shape)
        return [*_EVERY_DRAFT_GRAPH, *self._filters.warmup_options(shape.drafting[0], _EVERY_DRAFT_GRAPH[-1])]

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None) -> Pending:
        batch = hidden.batch
        prompt_reports = self._prompt_logprobs(hidden)
        if not batch.sampling:
            self._drafter(hidden, self._options)
            return Pending(prefilling=batch.prefilling)
        needs = self._options.needs(batch.sampling_rows)
        samples = (batch.buffer, self._index_range(batch.shape.samples, "samples"))
        picked, report = self._sample(hidden, grammar, needs)
        self._accept(*samples, picked, self._may_accept(batch, grammar))
        if Needs.CONSTRAIN in needs:
            self._keep(*samples, self._options.on_device())
        self._drafter(hidden, self._options)

        download = self._device.download(self._copy(*samples))
        self.latest_drafts.note(batch.sampling_rows, download)
        return Verdicts(
            batch.sampling,
            batch.prefilling,
            report=report,
            prompt_reports=prompt_reports,
            progress=download,
        )

    def _may_accept(self, batch: Batch, grammar: GrammarMask | None) -> Tensor:
        """Gives [samples, 1], with 0 for a request whose grammar's masks were made without knowing its drafts."""
        if grammar is None or grammar.follows_drafts:
            return self._all_may_accept[batch.shape.samples]
        with_grammar = set(grammar.request_ids)
        flags = np.zeros((batch.shape.samples, 1), np.int32)
        flags[: len(batch.sampling), 0] = [request.id not in with_grammar for request in batch.sampling]
        return self._device.upload(flags)

    # What follows is traced. The samples are the buffer's first section.

    def _read(self, buffer: Tensor, sample_range: Tensor) -> Samples:
        """Past its scheduled drafts, a request's last token is picked from again, and the result is not used."""
        first_tokens, rows, drafts = (column[:, None] for column in DRAFT_SAMPLES.read(buffer, sample_range))
        places = torch.arange(self._decode_query_len, dtype=torch.int32, device=rows.device)
        token_indexes = (first_tokens + torch.minimum(places, drafts)).flatten()
        positions = self._progress.positions_at(buffer, token_indexes)
        return Samples(token_indexes, rows.expand(-1, self._decode_query_len).flatten(), positions)

    def _inputs(self, rows: Tensor) -> Tensor:
        return self._progress.read(rows).inputs.contiguous()

    def _accept_drafts(self, buffer: Tensor, sample_range: Tensor, picked: Tensor, may_accept: Tensor) -> None:
        first_tokens, rows, scheduled = DRAFT_SAMPLES.read(buffer, sample_range)
        position = self._progress.positions_at(buffer, first_tokens)[:, None]
        own = self._progress.read(rows)
        picked = picked.view(-1, self._decode_query_len)

        verified = torch.minimum(own.drafted, scheduled[:, None]) * may_accept
        verified = torch.where(position + 1 < self._drafter.max_length, verified, 0)
        places = torch.arange(self._decode_query_len - 1, dtype=torch.int32, device=rows.device)
        first_miss = torch.where(picked[:, :-1] == own.inputs[:, 1:], verified, places).amin(-1, keepdim=True)
        accepted = torch.minimum(first_miss, verified)

        inputs = picked.gather(1, accepted.long()).expand(-1, self._decode_query_len)
        no_drafts = torch.zeros_like(accepted)
        self._progress.write(rows, Record(position + accepted + 1, no_drafts, verified, accepted, inputs, picked))

    def _keep_emitted(self, buffer: Tensor, sample_range: Tensor, table: Tensor) -> None:
        rows = DRAFT_SAMPLES.read(buffer, sample_range).rows
        own = self._progress.read(rows)
        self._constraints.keep(rows, own.picked, own.accepted, table.index_select(0, rows))

    def _copy_progress(self, buffer: Tensor, sample_range: Tensor) -> Tensor:
        return self._progress.copy(DRAFT_SAMPLES.read(buffer, sample_range).rows)
