"""Bans the bad words that have several tokens.

They are matched on the device, so that the token still in flight counts.

A request's words lie end to end. `matched[j]` says that the output so far ends with j's word up to and including j,
which one shift and one comparison keep true from token to token.
"""

import math

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.sampling.tracker import Objection, State, Tracker
from vllm_gaudi.step.options import MAX_BAD_WORD_TOKENS
from vllm_gaudi.step.types import Request

_ENCODED_SHAPE = (4, MAX_BAD_WORD_TOKENS)


class BadWords(Tracker):
    objection = Objection.ENDS_BAD_WORD
    encoded_size = math.prod(_ENCODED_SHAPE)

    def __init__(self, rows: int, vocabulary: int, device: Device) -> None:
        self._vocabulary = vocabulary
        self._tokens = device.upload(np.zeros((rows, MAX_BAD_WORD_TOKENS), np.int32))
        self._edges = device.upload(np.zeros((rows, 2, MAX_BAD_WORD_TOKENS), np.bool_))
        self._matched = device.upload(np.zeros((rows, MAX_BAD_WORD_TOKENS), np.bool_))

    def encode(self, request: Request, into: np.ndarray) -> None:
        """Stores each entry's token, and whether it begins its word, ends it, and is matched."""
        tokens, begins, ends, matched = into.reshape(_ENCODED_SHAPE)
        output = request.token_ids[request.prompt_length :]
        first = 0
        for word in request.options.bad_words:
            if len(word) == 1 or max(word) >= self._vocabulary:  # the model can never say the latter
                continue
            stop = first + len(word)
            tokens[first:stop] = word
            begins[first] = 1
            ends[stop - 1] = 1
            matched[first:stop] = [list(word[:size]) == output[-size:].tolist() for size in range(1, len(word) + 1)]
            first = stop

    def store(self, row: Tensor, encoded: Tensor) -> None:
        encoded = encoded.view(_ENCODED_SHAPE)
        flags = encoded[None, 1:] > 0
        self._tokens.index_copy_(0, row, encoded[:1].int())
        self._edges.index_copy_(0, row, flags[:, :2])
        self._matched.index_copy_(0, row, flags[:, 2])

    def read(self, rows: Tensor) -> State:
        begins, ends = self._edges.index_select(0, rows).unbind(1)
        return self._matched.index_select(0, rows), self._tokens.index_select(0, rows), begins, ends

    def write(self, rows: Tensor, changing: Tensor) -> None:
        self._matched.index_copy_(0, rows, changing)

    def after(self, state: State, token: Tensor) -> Tensor:
        matched, tokens, begins, _ = state
        return (_shifted(matched) | begins) & (tokens == token)

    def objects_to(self, state: State) -> Tensor:
        """Objects to each token that would complete a word."""
        matched, tokens, _, ends = state
        completes = _shifted(matched) & ends
        return completes.new_zeros(tokens.shape[0], self._vocabulary).scatter_add_(1, tokens.long(), completes)


def _shifted(flags: Tensor) -> Tensor:
    """The entry that wraps around does no harm: the first entry begins a word, and never ends one."""
    return torch.cat((flags[:, -1:], flags[:, :-1]), dim=1)
