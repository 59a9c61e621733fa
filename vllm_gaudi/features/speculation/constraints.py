"""Implements constraints at the position after each draft.

The drafts before it count there, but only emitted tokens are kept.
"""

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.constraints import IN_OUTPUT, Constraints, Tables
from vllm_gaudi.sampling.options import Column, column
from vllm_gaudi.step.buckets import Buckets


class ConstraintsAhead(Constraints):
    """Its state holds all tokens up to each row's last. The methods are traced."""

    def __init__(self, buckets: Buckets, config: SamplerConfig, compiler: Compiler) -> None:
        super().__init__(buckets, config, compiler)
        self._decode_query_len = buckets.limits.decode_query_len

    def apply(
        self, logits: Tensor, rows: Tensor, positions: Tensor, inputs: Tensor, options: Tensor, off_grammar: Tensor
    ) -> Tensor:
        """Each argument has an entry for each token that a request decodes.

        `inputs` [rows * decode_query_len, decode_query_len] are its last token and drafts.
        """
        rows, _ = self._own_rows(rows, options)
        drafts = inputs[:, 1:]
        places = torch.arange(self._decode_query_len, device=rows.device)
        comes_before = (
            (places[1:] <= places[:, None]).expand_as(drafts.unflatten(0, (-1, self._decode_query_len))).flatten(0, 1)
        )

        bias, penalties, marks = self._tables(rows)
        times = torch.zeros_like(logits).scatter_add_(1, drafts.long(), comes_before.float())
        is_new = (times > 0) & (marks < IN_OUTPUT)
        penalties = penalties + is_new * column(options, Column.PRESENCE) + times * column(options, Column.FREQUENCY)
        tables = Tables(bias, penalties, marks.add(is_new, alpha=IN_OUTPUT))
        states = [
            tracker.taking_in(tracker.read(rows), drafts.split(1, dim=1), comes_before.split(1, dim=1))
            for tracker in self._trackers
        ]
        return self._constrain(logits, tables, states, positions[:, None], options, off_grammar)

    def keep(self, rows: Tensor, picked: Tensor, accepted: Tensor, options: Tensor) -> None:
        """Counts the emitted tokens. These have one entry for each request."""
        rows, constrained = self._own_rows(rows, options)
        emitted = constrained & (torch.arange(self._decode_query_len, device=rows.device) <= accepted)
        # A token that repeats is written several times, so each of those writes holds the sum.
        times = ((picked[:, :, None] == picked[:, None]) & emitted[:, None]).float().sum(-1)
        self._count(rows, picked, times > 0, times * column(options, Column.FREQUENCY), options)
        for tracker in self._trackers:
            tracker.advance(rows, picked.split(1, dim=1), emitted.split(1, dim=1))
