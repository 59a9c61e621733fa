"""Defines the seam through which anything but the model takes part in a step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.step.buckets import Ladder
from vllm_gaudi.step.layout import Contents, Layout, Records, Section
from vllm_gaudi.step.types import Batch, ExtraLaunch, FlatBatch, Request, Run


@dataclass
class StepWriter:
    """Holds a step while it is being prepared. The source of tokens begins it, and each part may add to it."""

    batch: FlatBatch
    requests: Mapping[int, Request]  # by row
    sampling_rows: np.ndarray  # of the requests that get a token
    prompt_runs: Sequence[Run]  # the tokens whose ids the host has
    records: Contents  # a section that nobody writes holds padding alone
    scheduled_drafts: np.ndarray | None = None  # for each sample, where a request decodes several tokens
    launches: list[ExtraLaunch] = field(default_factory=list)  # which the forward stage makes before the model
    sizes: dict[str, int] = field(default_factory=dict)  # a bucket for each of the parts' `step_sizes`


class StepReader(NamedTuple):
    """It is a step as the embedding's graph sees it."""

    layout: Layout
    buffer: Tensor
    token_range: Tensor
    positions: Tensor

    def read(self, section: Section[Records]) -> Records:
        """Gives the columns of one of the parts' `sections`, each with a value for every token and its padding."""
        return self.layout.read_by_token(section, self.buffer, self.token_range)


class Part:
    """It is the one owner of some state, which it keeps by row.

    The stages call only the methods that a subclass defines.
    """

    sections: Sequence[Section] = ()  # of the step buffer, each with a record for every token
    step_inputs: Sequence[str] = ()  # those of its `inputs` that the model's layers read, through `step_input`
    # The buckets that `write` picks from, and layers read through `step_size`. Each multiplies the layers' shapes.
    step_sizes: Mapping[str, Ladder] = {}
    has_known_sizes = True  # whether `warmup_launches` has every recipe that its launches can need
    when_out_of_memory = ("running the largest step", "")  # what the largest of those does, and what would help

    def admit(self, row: int, request: Request) -> None:
        """A request has been given this row. It is new, or back from preemption."""

    def release(self, row: int) -> None:
        """The row's request has finished, or was aborted or preempted. A step of it may still be in flight."""

    def arrange(self) -> Sequence[ExtraLaunch]:
        """In the prepare stage, this comes before the tokens get their slots. Its launches are the step's first."""
        return ()

    def write(self, step: StepWriter) -> None:
        """In the prepare stage, it fills its sections, as in `step.records[SLOTS] = Slots(slots)`."""

    def before_model(self, batch: Batch) -> None:
        """In the forward stage, this comes before anything reads the step buffer."""

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        """Gives tensors, by name, for the model's `embed` and its layers.

        It is traced with the embedding. Assigning to an attribute of the part makes the next step slower, since that
        graph's replay is then learnt anew. So keep what changes with each step within a list, a dict or an array.
        """
        return {}

    def after_head(self, batch: Batch) -> None:
        """In the sample stage, this comes once the head's work is launched."""

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        """Gives one launch for each recipe that it may ask for, smallest first. They must change no state."""
        return ()


def with_own(method: Callable[..., object], parts: Iterable[Part]) -> list[Part]:
    """Picks the parts that define this method of `Part`, so that the others cost a step no time."""
    return [part for part in parts if getattr(type(part), method.__name__) is not method]
