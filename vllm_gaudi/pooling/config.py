"""What a pooling model is to the runner."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from vllm_gaudi.step.types import Request


class Reduction(enum.Enum):
    """How a text's final states become one vector. All but LAST need the whole text in one step."""

    FIRST = "first"
    LAST = "last"
    MEAN = "mean"


@dataclass(frozen=True)
class PoolingConfig:
    vocabulary: int
    reduction: Reduction | None  # None if each request wants every token
    head: Callable[[Sequence[Request], Sequence[Tensor]], Sequence[Tensor]]  # on the host, from [1 or tokens, hidden]
