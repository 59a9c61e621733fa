"""Defines what a drafter is."""

from vllm_gaudi.features.speculation.progress import Progress
from vllm_gaudi.sampling.options import OptionTable
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Hidden


class Drafter(Part):
    """Writes each sampled row's drafts into its progress. They change how fast tokens come, and never which."""

    def __init__(self, progress: Progress, max_length: int) -> None:
        """Its drafts are not verified for a request of `max_length` tokens or more."""
        self.progress = progress
        self.max_length = max_length

    def __call__(self, hidden: Hidden, options: OptionTable) -> None:
        """It is called after every step's verdicts, and also after a step in which nothing was sampled."""
        raise NotImplementedError
