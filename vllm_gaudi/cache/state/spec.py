"""Defines what a state layer computes, for single tokens and for a run of one request. All methods are traced."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.ops.recurrence import Recurrence, Terms, advance_one, advance_run
from vllm_gaudi.step.opaque import Stored


@dataclass(frozen=True)
class StateSpec:
    """A token's input is `channels` to convolve, and then `gates` for the recurrence.

    The weights are float32: the taps [kernel, channels], a bias, and then the recurrence's own. The states are each
    row's last inputs, and the recurrence's. A row starts clean at position 0, whatever it holds.
    """

    channels: int
    kernel: int
    dtype: torch.dtype
    state_dtypes: tuple[torch.dtype, ...]
    gates: int = 0
    recurrence: Recurrence | None = None  # it gets the convolution's result through SiLU
    in_place_from: int | None = None  # so many decodes advance the recurrence of all rows, where it lies

    @property
    def result_size(self) -> int:
        return self.recurrence.heads * self.recurrence.value_size if self.recurrence else self.channels

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        tail = (self.kernel - 1, self.channels)
        recurrence = self.recurrence
        return [tail, (recurrence.heads, recurrence.key_size, recurrence.value_size)] if recurrence else [tail]

    @property
    def row_bytes(self) -> int:
        pairs = zip(self.state_shapes, self.state_dtypes, strict=True)
        return sum(prod(shape) * dtype.itemsize for shape, dtype in pairs)

    def advance_decodes(
        self, inputs: Tensor, rows: Tensor, positions: Tensor, states: Stored, weights: Sequence[Tensor]
    ) -> Tensor:
        """Advances each of the `rows` by one token."""
        in_place = self.in_place_from is not None and rows.shape[0] >= self.in_place_from
        gathered = states[:1] if in_place else states
        own = read_states(gathered, rows, positions)
        window = torch.cat((own[0], inputs[:, None, : self.channels].float()), dim=1)
        output = (window * weights[0]).sum(1) + weights[1]
        if self.recurrence:
            terms = self.recurrence.terms(F.silu(output), inputs[:, self.channels :].float(), *weights[2:])
            if in_place:
                output = _advance_in_place(terms, rows, positions, states[1])
            else:
                output, own[1] = advance_one(terms, own[1])
        own[0] = window[:, 1:]
        write_states(gathered, rows, own)
        return output.flatten(1).to(self.dtype)

    def advance_run(
        self, inputs: Tensor, length: Tensor, before: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The first `length` [1] of the inputs are one row's next tokens. Takes and gives that row's states."""
        own = [state[0] for state in before]
        window = torch.cat((own[0], inputs[:, : self.channels].float()))
        output = self.convolve(window, weights)
        if self.recurrence:
            terms = self.recurrence.terms_of_run(F.silu(output), inputs[:, self.channels :].float(), *weights[2:])
            real = torch.arange(inputs.shape[0], device=inputs.device) < length
            output, own[1] = advance_run(terms, real[:, None], own[1])
        own[0] = window.index_select(0, torch.arange(self.kernel - 1, device=inputs.device) + length)
        return output.flatten(1).to(self.dtype), [state[None] for state in own]

    def convolve(self, window: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Takes [..., tokens, channels], which begins with the inputs that the state holds."""
        tokens = window.shape[-2] - (self.kernel - 1)
        output = weights[1]
        for tap in range(self.kernel):
            output = output + window[..., tap : tap + tokens, :] * weights[0][tap]
        return output


def _advance_in_place(terms: Terms, rows: Tensor, positions: Tensor, state: Tensor) -> Tensor:
    """A row that is not in the step gets terms of zero, which neither decay its state nor add to it."""

    def by_row(by_token: Tensor) -> Tensor:
        return by_token.new_zeros(state.shape[0], *by_token.shape[1:]).index_copy(0, rows.long(), by_token)

    old = torch.where(by_row(positions == 0)[:, None, None, None], 0, state).float()
    spread: list[Any] = [None if term is None else by_row(term) for term in terms]
    output, new = advance_one(Terms(*spread), old)
    state.copy_(new)
    return output.index_select(0, rows)


def read_states(states: Stored, rows: Tensor, positions: Tensor) -> list[Tensor]:
    """Clears a new request's state by `where`, since the row's last request may have left NaN."""
    begun = positions > 0
    return [
        torch.where(begun.view(-1, *[1] * (state.dim() - 1)), gather_rows(state, rows), 0).float() for state in states
    ]


def write_states(states: Stored, rows: Tensor, values: Sequence[Tensor]) -> None:
    for state, value in zip(states, values, strict=True):
        state.index_copy_(0, rows.long(), value.to(state.dtype))
