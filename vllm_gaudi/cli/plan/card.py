"""Defines a card that is not there."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vllm_gaudi.cli.plan.ledger import Ledger
from vllm_gaudi.cli.plan.report import SOFTWARE
from vllm_gaudi.cli.plan.speed.recorder import Recorder
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Download
from vllm_gaudi.device.card import Card


class CardModel(NamedTuple):
    generation: str
    total_bytes: int


class PlannedCard(Card):
    """It never runs out of memory, so a plan can say by how much a model is too large. Use it within its `ledger`."""

    type = "meta"
    collectives = "fake"

    def __init__(self, model: CardModel, settings: Settings) -> None:
        self.total_bytes = model.total_bytes
        self.ledger = Ledger()
        self._choose_kernels(model.generation, SOFTWARE, settings)

    def uncompiled(self, function: Callable[..., object]) -> Callable[..., object]:
        """Tells a recorder which ops a card would launch together."""

        @functools.wraps(function)
        def launch(*args: object, **kwargs: object) -> object:
            call = functools.partial(function, *args, **kwargs)
            return Recorder.active.run_graph(launch.__qualname__, call) if Recorder.active else call()

        return launch

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor.cpu())

    def mark(self) -> None:
        """Nothing is launched."""

    def synchronize(self) -> None:
        """Nothing is launched."""

    def memory(self) -> tuple[int, int]:
        return self.total_bytes - self.ledger.used, self.total_bytes

    def peak_memory(self, work: Callable[[], None]) -> int:
        self.ledger.peak = self.ledger.used
        work()
        return self.ledger.peak - self.ledger.used
