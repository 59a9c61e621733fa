"""Defines what a pooling model is to the runner."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from vllm_gaudi.step.types import Request


class Reduction(enum.Enum):
    """Says how a text's final states become one vector. All but LAST need the whole text in one step."""

    FIRST = "first"
    LAST = "last"
    MEAN = "mean"


class PoolingRequest(NamedTuple):
    """Holds what a request wants in place of a next token."""

    of_every_token: bool = False  # or else of one vector
    second_text: slice = slice(0)  # the positions of that of a pair
    params: Any = None  # for the host's pooler


@dataclass(frozen=True)
class PoolingConfig:
    vocabulary: int
    reduction: Reduction | None  # None if each request wants every token
    head: Callable[[Sequence[Request], Sequence[Tensor]], Sequence[Tensor]]  # on the host, from [1 or tokens, hidden]
