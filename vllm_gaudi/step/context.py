"""Defines the running step, as the model's layers see it. It exists only while a model or its drafter runs."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_gaudi.step.shapes import Shape

ModelScope = Callable[[], contextlib.AbstractContextManager[object]]  # whatever else a model must run within
HostAttention = Sequence[Any]  # for each attention group: what the cache has laid out for it beside the step buffer


@dataclass(frozen=True)
class StepContext:
    """A layer's graph may read the tensors and the numbers. The other fields are for code that runs outside graphs."""

    buffer: Tensor
    token_range: Tensor
    positions: Tensor
    slot_mapping: Tensor
    record_offsets: tuple[Tensor, ...]  # see `Layout.read_record_offsets`
    block_ranges: tuple[Tensor, ...]  # in a decode step on a card, for each attention type: as long as its list
    shape: Shape
    host_attention: HostAttention
    unused_zeros: list[Tensor]  # like the embeddings; whoever takes them out may write to them
    real_tokens: int | None  # before the padding. A step of warm-up has None, and stands for every count.
    decode_query_len: int = 1  # the tokens of each decoding request
    lists_in_place: bool = False  # as in `DecodeShape`

    def with_zeros(self, zeros: Tensor) -> "StepContext":
        """Gives the same step, with its inputs, for a second model to run on."""
        other = copy.copy(self)
        vars(other)["unused_zeros"] = [zeros]
        return other

    def add_inputs(self, names: Sequence[str], inputs: Sequence[Tensor | int]) -> None:
        """They become attributes, since a replay follows only a context's own tensors."""
        for name, value in zip(names, inputs, strict=True):
            assert name not in vars(self), f"two inputs are named {name}"
            vars(self)[name] = value


_running: StepContext | None = None


def current_step() -> StepContext:
    assert _running is not None, "no step is running"
    return _running


def step_input(name: str) -> Tensor:
    """Gives a layer one of the parts' `step_inputs` for the running step. It may be traced."""
    return getattr(current_step(), name)


def step_size(name: str) -> int:
    """Gives a layer one of the parts' `step_sizes` for the running step. Each value is traced by itself."""
    return getattr(current_step(), name)


@contextlib.contextmanager
def running(step: StepContext) -> Iterator[None]:
    global _running
    assert _running is None, "a step is already running"
    _running = step
    try:
        yield
    finally:
        _running = None
