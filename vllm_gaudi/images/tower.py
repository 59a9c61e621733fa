"""What turns an image into embeddings."""

from collections.abc import Iterator
from typing import Any, Protocol

from vllm_gaudi.step.types import TowerLaunch


class Tower(Protocol):
    @property
    def has_known_sizes(self) -> bool:
        """Whether `samples` has every size that an image can need."""

    def cut(self, data: Any, tokens: int) -> Iterator[TowerLaunch]:
        """The launches that make one image's `tokens` embeddings, in order. This launches nothing yet."""

    def samples(self) -> list[TowerLaunch]:
        """One of each size that is known beforehand, smallest first."""
