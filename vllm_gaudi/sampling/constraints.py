"""Masks, bias and penalties. Their state lives on the device, so they count the token still in flight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.sampling.bad_words import BadWords
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.options import Column, column
from vllm_gaudi.sampling.thinking import Thinking
from vllm_gaudi.sampling.tracker import Objection, State, Tracker
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Request

_MOST_BIAS = 1e15  # leaves room for the largest repetition penalty and a small temperature

# The bits of a token's marks.
_STOPS = int(Objection.STOPS)
_NOT_ALLOWED = int(Objection.NOT_ALLOWED)
_IN_PROMPT = 32
IN_OUTPUT = 64


class Tables(NamedTuple):
    """Each table is [rows, vocabulary]."""

    bias: Tensor
    penalties: Tensor  # for presence and frequency
    marks: Tensor


class Constraints(Part):
    """It keeps one row of state for each request.

    Rows of unconstrained requests are stale; those read the spare row instead.

    The tables in which a step changes single entries are flat, since only a direct write stays in place on a card.
    """

    def __init__(self, buckets: Buckets, config: SamplerConfig, compiler: Compiler) -> None:
        vocabulary = config.vocabulary
        self._spare_row = buckets.spare_row
        self._vocabulary = vocabulary
        self._device = compiler.device
        rows = buckets.spare_row + 1
        self._bias = torch.zeros(rows, vocabulary, dtype=torch.float32, device=self._device.type)
        self._penalties = self._bias.new_zeros(rows * vocabulary)
        self._marks = self._bias.new_zeros(rows * vocabulary, dtype=torch.int8)
        self._trackers: list[Tracker] = [BadWords(rows, vocabulary, self._device)]
        if config.thinking_ends:
            self._trackers.append(Thinking(rows, config, self._device))
        self._sections = (
            1,
            3 * vocabulary,
            *(each.encoded_size for each in self._trackers),
        )  # of an admission's upload
        self._store = compiler.compile(self._store_row)

    def admit(self, row: int, request: Request) -> None:
        """A constrained request costs one upload and one launch."""
        options = request.options
        if not options.constrained:
            return
        vocabulary = self._vocabulary
        packed = np.zeros(sum(self._sections), np.float32)
        row_number, tables, *encoded = np.split(packed, np.cumsum(self._sections[:-1]))
        bias, penalties, marks = tables.reshape(3, vocabulary)
        output = request.token_ids[request.prompt_length :]

        row_number[0] = row
        bias[list(options.logit_bias)] = np.clip(list(options.logit_bias.values()), -_MOST_BIAS, _MOST_BIAS)
        # Summed token by token, as the device does, so that preemption changes no bit.
        penalties[output] = options.presence_penalty
        np.add.at(penalties, output, np.float32(options.frequency_penalty))
        if options.allowed_token_ids:
            marks[:] = _NOT_ALLOWED
            marks[list(options.allowed_token_ids)] = 0
        marks[[word[0] for word in options.bad_words if len(word) == 1 and word[0] < vocabulary]] = _NOT_ALLOWED
        marks[[token for token in options.stop_token_ids if 0 <= token < vocabulary]] += _STOPS
        marks[request.prompt_tokens] += _IN_PROMPT  # numpy adds once to an index that repeats
        marks[output] += IN_OUTPUT
        for tracker, own in zip(self._trackers, encoded, strict=True):
            tracker.encode(request, own)
        self._store(self._device.upload(packed))

    def release(self, row: int) -> None:
        """Clearing would cost a launch. No step reads the row before a constrained request has overwritten it."""

    # What follows is traced.

    def _store_row(self, packed: Tensor) -> None:
        row_number, tables, *encoded = packed.split(self._sections)
        bias, penalties, marks = tables.view(3, -1).unbind()
        row = row_number.long()
        entries = row * self._vocabulary + torch.arange(self._vocabulary, device=row.device)
        self._bias.index_copy_(0, row, bias[None])
        self._penalties.index_copy_(0, entries, penalties)
        self._marks.index_copy_(0, entries, marks.to(torch.int8))
        for tracker, own in zip(self._trackers, encoded, strict=True):
            tracker.store(row, own)

    def apply(
        self, logits: Tensor, rows: Tensor, positions: Tensor, last_tokens: Tensor, options: Tensor, off_grammar: Tensor
    ) -> Tensor:
        """Counts each row's last token, then constrains its logits. `off_grammar` is true for a forbidden token."""
        rows, constrained = self._own_rows(rows, options)
        positions = positions[:, None]
        last_tokens = last_tokens[:, None]
        uncounted = constrained & (positions >= column(options, Column.ADMITTED_LENGTH))
        self._count(rows, last_tokens, uncounted, column(options, Column.FREQUENCY), options)
        states = [tracker.advance(rows, (last_tokens,), (uncounted,)) for tracker in self._trackers]
        return self._constrain(logits, self._tables(rows), states, positions, options, off_grammar)

    def _own_rows(self, rows: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives [rows, 1], which says which rows are constrained."""
        constrained = column(options, Column.CONSTRAINED) > 0
        return torch.where(constrained[:, 0], rows.long(), self._spare_row), constrained

    def _constrain(
        self,
        logits: Tensor,
        tables: Tables,
        states: Sequence[State],
        positions: Tensor,
        options: Tensor,
        off_grammar: Tensor,
    ) -> Tensor:
        logits = logits + tables.bias
        repetition = column(options, Column.REPETITION)
        damping = torch.where(logits > 0, repetition.reciprocal(), repetition)
        logits = logits * torch.where(tables.marks >= _IN_PROMPT, damping, 1.0) - tables.penalties

        # The tokens with the least against them remain. That is nothing, unless the options would leave no token:
        # vLLM fails a request that breaks its grammar, so the lesser options then give way.
        too_short = positions + 1 < column(options, Column.MIN_LENGTH)
        marks_in_force = too_short.to(torch.int8) * _STOPS + _NOT_ALLOWED
        against = tables.marks & marks_in_force
        for tracker, state in zip(self._trackers, states, strict=True):
            against = against.add(tracker.objects_to(state), alpha=int(tracker.objection))
        against = against.add(off_grammar, alpha=int(Objection.BREAKS_GRAMMAR))
        return torch.where(against == against.amin(-1, keepdim=True), logits, -torch.inf)

    def _count(self, rows: Tensor, tokens: Tensor, uncounted: Tensor, added: Tensor, options: Tensor) -> None:
        """Of `tokens` [rows, any], those that are `uncounted` are in the output, and `added` joins their penalty."""
        entries = (rows[:, None] * self._vocabulary + tokens).flatten()
        marks = self._marks.index_select(0, entries).view_as(tokens)
        penalties = self._penalties.index_select(0, entries).view_as(tokens)
        so_far = torch.where(marks >= IN_OUTPUT, penalties, column(options, Column.PRESENCE))
        penalties = torch.where(uncounted, so_far + added, penalties)
        marks = torch.where(uncounted, marks | IN_OUTPUT, marks)
        self._penalties.index_copy_(0, entries, penalties.flatten())
        self._marks.index_copy_(0, entries, marks.flatten())

    def _tables(self, rows: Tensor) -> Tables:
        return Tables(
            gather_rows(self._bias, rows),
            gather_rows(self._penalties.view(-1, self._vocabulary), rows),
            gather_rows(self._marks.view(-1, self._vocabulary), rows),
        )
