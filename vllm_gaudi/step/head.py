"""Defines the seam for what becomes of a step's final states: tokens, vectors, or nothing on this rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_gaudi.step.options import Options
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import GrammarMask, Hidden, Request, StepResult


@dataclass(frozen=True)
class Pending:
    """Holds a step's results on their way to the host. It holds all that is needed to read them, so any thread may."""

    requests: Sequence[Request] = ()  # those that get a result
    prefilling: Sequence[str] = ()  # the ids of those that are still in mid-prompt

    def wait(self, request_ids: list[str]) -> StepResult:
        """Waits for the copies and trims their padding. The ids are those of `requests` and then `prefilling`."""
        return StepResult(request_ids, [[] for _ in request_ids])


class Head(Part):
    """This one makes nothing of the states, as on every rank of a pipeline but the last."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.parts: list[Part] = []  # those that it owns

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None) -> Pending:
        """Launches its work and starts the copies to the host, without waiting for either."""
        return Pending()

    def warmup_options(self, shape: Shape) -> Sequence[Options]:
        """Gives the options of requests that between them run each of its graphs, in a step that has samples."""
        return [Options()]
