"""Defines what an image is, and what turns one into embeddings."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from vllm_gaudi.step.shapes import Recipe


class Image(NamedTuple):
    key: str  # equal for equal images, in any request
    positions: np.ndarray  # of the tokens that stand for it, ascending
    data: Any  # for the tower


class TowerLaunch(NamedTuple):
    """It is an image, or a part of one, that the tower takes at once."""

    run: Callable[[], Tensor]  # gives [tokens and any padding, width]
    tokens: int
    recipe: Recipe


class Tower(Protocol):
    @property
    def has_known_sizes(self) -> bool:
        """Says whether `samples` has every size that an image can need."""

    def cut(self, data: Any, tokens: int) -> Iterator[TowerLaunch]:
        """Gives the launches that make one image's `tokens` embeddings, in order. This launches nothing yet."""

    def samples(self) -> list[TowerLaunch]:
        """Gives one launch of each size that is known beforehand, smallest first."""
