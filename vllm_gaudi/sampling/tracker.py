"""Defines the seam for an option that follows a request's output token by token, on the device."""

import enum
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.step.types import Request

State = tuple[Tensor, ...]  # each [rows, any]; only the first changes from token to token


class Objection(enum.IntEnum):
    """Holds what can speak against a token. Each outweighs all those before it."""

    STOPS = 1
    ENDS_BAD_WORD = 2
    NOT_ALLOWED = 4
    GOES_ON_THINKING = 8
    BREAKS_GRAMMAR = 16


class Tracker:
    """All methods but `encode` are traced."""

    objection: ClassVar[Objection]
    encoded_size: int

    def encode(self, request: Request, into: np.ndarray) -> None:
        """Fills float32 zeros of `encoded_size` with the state after the tokens that the request brings."""
        raise NotImplementedError

    def store(self, row: Tensor, encoded: Tensor) -> None:
        raise NotImplementedError

    def read(self, rows: Tensor) -> State:
        raise NotImplementedError

    def write(self, rows: Tensor, changing: Tensor) -> None:
        raise NotImplementedError

    def after(self, state: State, token: Tensor) -> Tensor:
        """Gives the state's first tensor after one more token [rows, 1]."""
        raise NotImplementedError

    def objects_to(self, state: State) -> Tensor:
        """Says, as bool [rows, vocabulary], which tokens may not come next."""
        raise NotImplementedError

    def taking_in(self, state: State, tokens: Sequence[Tensor], real: Sequence[Tensor]) -> State:
        """Gives the state after each of the tokens, where it is `real`."""
        for token, is_real in zip(tokens, real, strict=True):
            state = (torch.where(is_real, self.after(state, token), state[0]), *state[1:])
        return state

    def advance(self, rows: Tensor, tokens: Sequence[Tensor], real: Sequence[Tensor]) -> State:
        state = self.taking_in(self.read(rows), tokens, real)
        self.write(rows, state[0])
        return state
