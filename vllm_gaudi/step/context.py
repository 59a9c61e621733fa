"""The running step, as the model's layers see it. It exists only while the forward stage runs the model."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_gaudi.step.shapes import Shape

ModelScope = Callable[[], contextlib.AbstractContextManager[Any]]  # whatever else a model must run within


@dataclass(frozen=True)
class StepContext:
    """A layer's graph may read the tensors and `width`. The other fields are for code that runs outside graphs."""

    buffer: Tensor
    token_range: Tensor
    positions: Tensor
    slot_mapping: Tensor
    record_offsets: tuple[Tensor, ...]  # see `Layout.read_record_offsets`
    block_ranges: tuple[Tensor, ...]  # in a decode step on a card, for each kind of attention: as long as its list
    shape: Shape
    host_attention: list[Any]  # on the CPU, for each lane: what the cache laid out for it
    unused_zeros: list[Tensor]  # like the embeddings; whoever takes them out may write to them
    width: int = 1  # the tokens of each decoding request
    adapter_slots: Tensor | None = None  # with LoRA: [tokens, 1]
    axis_positions: Tensor | None = None  # with images and multi-axis rotary positions: [tokens, 3]


_running: StepContext | None = None


def current_step() -> StepContext:
    assert _running is not None, "no step is running"
    return _running


@contextlib.contextmanager
def running(step: StepContext) -> Iterator[None]:
    global _running
    assert _running is None, "a step is already running"
    _running = step
    try:
        yield
    finally:
        _running = None
