"""Masks, bias, penalties and bad words. Their state lives on the device, so they count the token still in flight."""

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.sampling import apply_penalties
from vllm_gaudi.sampling.options import Column, column
from vllm_gaudi.step.types import MAX_BAD_WORD_TOKENS, Request

_LARGEST = 1e30  # leaves room to divide by a small temperature


class Constraints:
    """One row of state per request. Rows of unconstrained requests are stale; those read the spare row instead.

    A request's bad words lie end to end in `words`. `matched[j]` says that the output so far ends with j's word up to
    and including j, which one shift and one comparison keep true from token to token.
    """

    def __init__(self, rows: int, vocabulary: int, compiler: Compiler) -> None:
        self.spare, self.vocabulary, self.device = rows, vocabulary, compiler.device
        on = self.device.type
        self.bias, self.history = (torch.zeros(rows + 1, vocabulary, dtype=torch.float32, device=on) for _ in range(2))
        self.stops = torch.zeros(rows + 1, vocabulary, dtype=torch.bool, device=on)
        # Per row: each entry's token, whether it begins its word, and whether it ends it.
        self.words = self.device.upload(np.zeros((rows + 1, 3, MAX_BAD_WORD_TOKENS), np.int32))
        self.matched = self.device.upload(np.zeros((rows + 1, MAX_BAD_WORD_TOKENS), np.bool_))
        self._store = compiler.compile(self._store_row)

    def admit(self, row: int, request: Request) -> None:
        """One upload and one launch."""
        options, size = request.options, self.vocabulary
        packed = np.zeros(1 + 3 * size + 4 * MAX_BAD_WORD_TOKENS, np.float32)
        packed[0] = row
        bias, history, stops = packed[1 : 1 + 3 * size].reshape(3, size)
        tokens, begins, ends, matched = packed[1 + 3 * size :].reshape(4, -1)
        output = request.tokens[request.prompt_length :]

        if options.allowed_token_ids:
            bias[:] = -np.inf
            bias[list(options.allowed_token_ids)] = 0
        bias[list(options.logit_bias)] += np.clip(list(options.logit_bias.values()), -_LARGEST, _LARGEST)
        history[request.tokens[: request.prompt_length]] = 0.5
        history += np.bincount(output, minlength=size)
        stops[[token for token in options.stop_token_ids if 0 <= token < size]] = 1

        at = 0
        for word in options.bad_words:
            if max(word) >= size:  # the tokenizer knows it, but the model can never say it
                continue
            if len(word) == 1:
                bias[word[0]] = -np.inf
                continue
            tokens[at : at + len(word)], begins[at], ends[at + len(word) - 1] = word, 1, 1
            matched[at : at + len(word)] = [list(word[:n]) == output[-n:].tolist() for n in range(1, len(word) + 1)]
            at += len(word)
        self._store(self.device.upload(packed))

    def _store_row(self, packed: Tensor) -> None:
        row, dense, words = packed.split((1, 3 * self.vocabulary, 4 * MAX_BAD_WORD_TOKENS))
        row, dense, words = row.long(), dense.view(1, 3, -1), words.view(1, 4, -1)
        self.bias.index_copy_(0, row, dense[:, 0])
        self.history.index_copy_(0, row, dense[:, 1])
        self.stops.index_copy_(0, row, dense[:, 2] > 0)
        self.words.index_copy_(0, row, words[:, :3].int())
        self.matched.index_copy_(0, row, words[:, 3] > 0)

    def apply(self, logits: Tensor, rows: Tensor, positions: Tensor, previous: Tensor, options: Tensor) -> Tensor:
        """Count each row's `previous` token, then constrain its logits. Meant to be traced."""
        active = column(options, Column.CONSTRAINED) > 0
        rows = torch.where(active[:, 0], rows, self.spare)
        positions, previous = positions[:, None], previous[:, None]
        uncounted = active & (positions >= column(options, Column.KNOWN))

        history = self.history.index_select(0, rows).scatter_add(1, previous.long(), uncounted.float())
        self.history.index_copy_(0, rows, history)
        too_short = positions + 1 < column(options, Column.MIN_LENGTH)
        # Only a grammar can make these leave no token, and vLLM fails a request that breaks its grammar.
        logits = _unless_empty(logits + self.bias.index_select(0, rows), logits)
        for banned in (self._word_endings(rows, previous, uncounted), self.stops.index_select(0, rows) & too_short):
            logits = _unless_empty(torch.where(banned, -torch.inf, logits), logits)

        penalties = (column(options, which) for which in (Column.REPETITION, Column.FREQUENCY, Column.PRESENCE))
        return apply_penalties(logits, history, *penalties).clamp(max=_LARGEST)

    def _word_endings(self, rows: Tensor, previous: Tensor, uncounted: Tensor) -> Tensor:
        """bool [rows, vocabulary]: the tokens that would complete a bad word."""
        tokens, begins, ends = self.words.index_select(0, rows).unbind(1)
        matched = self.matched.index_select(0, rows)
        matched = torch.where(uncounted, (_shifted(matched) | (begins > 0)) & (tokens == previous), matched)
        self.matched.index_copy_(0, rows, matched)
        completes = (_shifted(matched) & (ends > 0)).float()
        return completes.new_zeros(rows.shape[0], self.vocabulary).scatter_add(1, tokens.long(), completes) > 0


def _shifted(flags: Tensor) -> Tensor:
    return torch.cat((torch.zeros_like(flags[:, :1]), flags[:, :-1]), dim=1)


def _unless_empty(masked: Tensor, logits: Tensor) -> Tensor:
    return torch.where(masked.amax(-1, keepdim=True) > -torch.inf, masked, logits)
