"""Bad words of several tokens. They are matched on the device, so that the token still in flight counts.

A request's words lie end to end. `matched[j]` says that the output so far ends with j's word up to and including j,
which one shift and one comparison keep true from token to token.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.step.options import MAX_BAD_WORD_TOKENS

ENCODED_SHAPE = (4, MAX_BAD_WORD_TOKENS)


def encode_words(words: Iterable[Sequence[int]], output: np.ndarray, into: np.ndarray) -> None:
    """Fill zeros of ENCODED_SHAPE: each entry's token, whether it begins its word, ends it, and is matched."""
    tokens, begins, ends, matched = into
    first = 0
    for word in words:
        stop = first + len(word)
        tokens[first:stop] = word
        begins[first] = 1
        ends[stop - 1] = 1
        matched[first:stop] = [list(word[:length]) == output[-length:].tolist() for length in range(1, len(word) + 1)]
        first = stop


class BadWords:
    """All methods are meant to be traced."""

    def __init__(self, rows: int, vocabulary: int, device: Device) -> None:
        self._vocabulary = vocabulary
        self._tokens = device.upload(np.zeros((rows, MAX_BAD_WORD_TOKENS), np.int32))
        self._edges = device.upload(np.zeros((rows, 2, MAX_BAD_WORD_TOKENS), np.bool_))
        self._matched = device.upload(np.zeros((rows, MAX_BAD_WORD_TOKENS), np.bool_))

    def store(self, row: Tensor, encoded: Tensor) -> None:
        flags = encoded[None, 1:] > 0
        self._tokens.index_copy_(0, row, encoded[:1].int())
        self._edges.index_copy_(0, row, flags[:, :2])
        self._matched.index_copy_(0, row, flags[:, 2])

    def advance(self, rows: Tensor, last_tokens: Tensor, uncounted: Tensor) -> Tensor:
        """Take in each row's last token, if `uncounted`. Gives bool [rows, vocabulary]: what would complete a word."""
        tokens = self._tokens.index_select(0, rows)
        begins, ends = self._edges.index_select(0, rows).unbind(1)
        matched = self._matched.index_select(0, rows)
        matched = torch.where(uncounted, (_shifted(matched) | begins) & (tokens == last_tokens), matched)
        self._matched.index_copy_(0, rows, matched)
        completes = _shifted(matched) & ends
        return completes.new_zeros(rows.shape[0], self._vocabulary).scatter_add_(1, tokens.long(), completes)


def _shifted(flags: Tensor) -> Tensor:
    """The entry that wraps around does no harm: the first entry begins a word, and never ends one."""
    return torch.cat((flags[:, -1:], flags[:, :-1]), dim=1)
