"""Records which graphs a call through Dynamo launches, and on what."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from vllm_gaudi.compile.trace import Trace


class Launch(NamedTuple):
    graph: Callable[..., Any]
    trace: Trace
    inputs: Sequence[Any]
    outputs: Sequence[Any]


_launches: ContextVar[list[Launch]] = ContextVar("launches")


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Launches within a nested recording belong to that one alone."""
    launches: list[Launch] = []
    outer = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(outer)


def recorded(graph: Callable[..., Any], trace: Trace) -> Callable[..., Any]:
    def launch(*inputs: Any) -> Any:
        outputs = graph(*inputs)
        _launches.get().append(Launch(graph, trace, inputs, outputs))
        return outputs

    return launch
