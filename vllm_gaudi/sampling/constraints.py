"""Masks, bias and penalties. Their state lives on the device, so they count the token still in flight."""

import math

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.bad_words import ENCODED_SHAPE, BadWords, encode_words
from vllm_gaudi.sampling.options import Column, column
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.types import Request

_MOST_BIAS = 1e15  # leaves room for the largest repetition penalty and a small temperature

# The bits of a token's marks. Each of the first four speaks against the token, and outweighs all those before it.
_STOPS = 1
_ENDS_BAD_WORD = 2
_NOT_ALLOWED = 4
_BREAKS_GRAMMAR = 8
_IN_PROMPT = 16
_IN_OUTPUT = 32


class Constraints:
    """One row of state per request. Rows of unconstrained requests are stale; those read the spare row instead.

    The tables in which a step changes single entries are flat, since only a direct write stays in place on a card.
    """

    def __init__(self, buckets: Buckets, vocabulary: int, compiler: Compiler) -> None:
        self._spare_row = buckets.spare_row
        self._vocabulary = vocabulary
        self._device = compiler.device
        rows = buckets.spare_row + 1
        self._bias = torch.zeros(rows, vocabulary, dtype=torch.float32, device=self._device.type)
        self._penalties = self._bias.new_zeros(rows * vocabulary)  # for presence and frequency
        self._marks = self._bias.new_zeros(rows * vocabulary, dtype=torch.int8)
        self._bad_words = BadWords(rows, vocabulary, self._device)
        self._sections = (1, 3 * vocabulary, math.prod(ENCODED_SHAPE))  # of an admission's upload
        self._store = compiler.compile(self._store_row)

    def admit(self, row: int, request: Request) -> None:
        """One upload and one launch, for a constrained request."""
        options = request.options
        if not options.constrained:
            return
        vocabulary = self._vocabulary
        packed = np.zeros(sum(self._sections), np.float32)
        row_number, tables, encoded_words = np.split(packed, np.cumsum(self._sections[:-1]))
        bias, penalties, marks = tables.reshape(3, vocabulary)
        output = request.token_ids[request.prompt_length :]
        words = [word for word in options.bad_words if max(word) < vocabulary]  # the model can never say the others

        row_number[0] = row
        bias[list(options.logit_bias)] = np.clip(list(options.logit_bias.values()), -_MOST_BIAS, _MOST_BIAS)
        # Summed token by token, as the device does, so that preemption changes no bit.
        penalties[output] = options.presence_penalty
        np.add.at(penalties, output, np.float32(options.frequency_penalty))
        if options.allowed_token_ids:
            marks[:] = _NOT_ALLOWED
            marks[list(options.allowed_token_ids)] = 0
        marks[[word[0] for word in words if len(word) == 1]] = _NOT_ALLOWED
        marks[[token for token in options.stop_token_ids if 0 <= token < vocabulary]] += _STOPS
        marks[request.token_ids[: request.prompt_length]] += _IN_PROMPT  # numpy adds once to an index that repeats
        marks[output] += _IN_OUTPUT
        encode_words((word for word in words if len(word) > 1), output, encoded_words.reshape(ENCODED_SHAPE))
        self._store(self._device.upload(packed))

    def release(self, row: int) -> None:
        """Clearing would cost a launch. No step reads the row before a constrained request has overwritten it."""

    # What follows is traced.

    def _store_row(self, packed: Tensor) -> None:
        row_number, tables, encoded_words = packed.split(self._sections)
        bias, penalties, marks = tables.view(3, -1).unbind()
        row = row_number.long()
        entries = row * self._vocabulary + torch.arange(self._vocabulary, device=row.device)
        self._bias.index_copy_(0, row, bias[None])
        self._penalties.index_copy_(0, entries, penalties)
        self._marks.index_copy_(0, entries, marks.to(torch.int8))
        self._bad_words.store(row, encoded_words.view(ENCODED_SHAPE))

    def apply(
        self, logits: Tensor, rows: Tensor, positions: Tensor, last_tokens: Tensor, options: Tensor, off_grammar: Tensor
    ) -> Tensor:
        """Count each row's last token, then constrain its logits. `off_grammar` is true for a forbidden token."""
        constrained = column(options, Column.CONSTRAINED) > 0
        rows = torch.where(constrained[:, 0], rows.long(), self._spare_row)
        positions = positions[:, None]
        last_tokens = last_tokens[:, None]
        uncounted = constrained & (positions >= column(options, Column.ADMITTED_LENGTH))
        self._count(rows[:, None] * self._vocabulary + last_tokens, uncounted, options)
        ends_bad_word = self._bad_words.advance(rows, last_tokens, uncounted)
        marks = self._select(self._marks, rows)

        logits = logits + self._bias.index_select(0, rows)
        repetition = column(options, Column.REPETITION)
        damping = torch.where(logits > 0, repetition.reciprocal(), repetition)
        logits = logits * torch.where(marks >= _IN_PROMPT, damping, 1.0) - self._select(self._penalties, rows)

        # The tokens with the least against them remain. That is nothing, unless the options would leave no token:
        # vLLM fails a request that breaks its grammar, so the lesser options then give way.
        too_short = positions + 1 < column(options, Column.MIN_LENGTH)
        marks_in_force = too_short.to(torch.int8) * _STOPS + _NOT_ALLOWED
        against = marks & marks_in_force
        against = against.add(ends_bad_word, alpha=_ENDS_BAD_WORD)
        against = against.add(off_grammar, alpha=_BREAKS_GRAMMAR)
        return torch.where(against == against.amin(-1, keepdim=True), logits, -torch.inf)

    def _count(self, entries: Tensor, uncounted: Tensor, options: Tensor) -> None:
        """`entries` [rows, 1] are the last tokens' places in the flat tables."""
        entries = entries.flatten()
        marks = self._marks.index_select(0, entries)[:, None]
        penalties = self._penalties.index_select(0, entries)[:, None]
        so_far = torch.where(marks >= _IN_OUTPUT, penalties, column(options, Column.PRESENCE))
        penalties = torch.where(uncounted, so_far + column(options, Column.FREQUENCY), penalties)
        marks = torch.where(uncounted, marks | _IN_OUTPUT, marks)
        self._penalties.index_copy_(0, entries, penalties.flatten())
        self._marks.index_copy_(0, entries, marks.flatten())

    def _select(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.view(-1, self._vocabulary).index_select(0, rows)
