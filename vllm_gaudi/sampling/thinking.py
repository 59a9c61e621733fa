"""Once a stretch of reasoning has as many tokens as its budget, this forces the tokens that end it.

A row's state is the length of its open stretch, or -1, and then its newest tokens. Past the budget, that length says
which token of the end comes next.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.tracker import Objection, State, Tracker
from vllm_gaudi.step.types import Request

_NO_BUDGET = 1 << 23  # above any length, and exact in float32


class Thinking(Tracker):
    objection = Objection.GOES_ON_THINKING

    def __init__(self, rows: int, config: SamplerConfig, device: Device) -> None:
        self._config = config
        self._start = device.upload(np.array(config.thinking_start, np.int32))
        self._ends = [device.upload(np.array(end, np.int32)) for end in config.thinking_ends]
        self._forced_length = len(config.thinking_ends[0])
        self._kept = max(map(len, (config.thinking_start, *config.thinking_ends)))
        self.encoded_size = 2 + self._kept
        self._budgets = device.upload(np.full((rows, 1), _NO_BUDGET, np.int32))
        self._states = device.upload(np.full((rows, 1 + self._kept), -1, np.int32))

    def encode(self, request: Request, into: np.ndarray) -> None:
        wanted = request.options.thinking_budget
        budget = _NO_BUDGET if wanted is None else min(wanted, _NO_BUDGET)
        tokens = np.pad(request.token_ids, (self._kept, 0), constant_values=-1)
        into[:] = (
            budget,
            self._open_length(tokens, self._kept + request.prompt_length, budget),
            *tokens[-self._kept :],
        )

    def _open_length(self, tokens: np.ndarray, prompt_length: int, budget: int) -> int:
        opened = _after_last(tokens, self._config.thinking_start)
        if opened <= max(_after_last(tokens, end) for end in self._config.thinking_ends):
            return -1
        length = min(len(tokens) - opened, budget + len(tokens) - prompt_length)  # a prompt may be over the budget
        return length if length < budget else budget + (length - budget) % self._forced_length

    def store(self, row: Tensor, encoded: Tensor) -> None:
        self._budgets.index_copy_(0, row, encoded[None, :1].int())
        self._states.index_copy_(0, row, encoded[None, 1:].int())

    def read(self, rows: Tensor) -> State:
        return self._states.index_select(0, rows), self._budgets.index_select(0, rows)

    def write(self, rows: Tensor, changing: Tensor) -> None:
        self._states.index_copy_(0, rows, changing)

    def after(self, state: State, token: Tensor) -> Tensor:
        changing, budget = state
        newest = torch.cat((changing[:, 2:], token), dim=1)
        length = changing[:, :1]
        length = torch.where(length < 0, length, length + 1)
        # Only a grammar can keep the end from coming. It is then tried again.
        length = torch.where(length < budget + self._forced_length, length, budget)
        length = torch.where(_ends_with(newest, self._start), 0, length)
        for end in self._ends:
            length = torch.where(_ends_with(newest, end), -1, length)
        return torch.cat((length, newest), dim=1)

    def objects_to(self, state: State) -> Tensor:
        changing, budget = state
        past_budget = changing[:, 0] - budget[:, 0]
        forced = self._ends[0].index_select(0, past_budget.clamp(min=0))
        others = torch.arange(self._config.vocabulary, device=forced.device) != forced[:, None]
        return others & (past_budget >= 0)[:, None]


def _ends_with(newest: Tensor, marker: Tensor) -> Tensor:
    return (newest[:, -len(marker) :] == marker).all(-1, keepdim=True)


def _after_last(tokens: np.ndarray, marker: tuple[int, ...]) -> int:
    """Gives the place after the last occurrence, or 0 if there is none."""
    (places,) = (sliding_window_view(tokens, len(marker)) == marker).all(-1).nonzero()
    return int(places[-1]) + len(marker) if len(places) else 0
