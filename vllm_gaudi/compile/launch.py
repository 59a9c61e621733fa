"""Records which graphs a call through Dynamo launches, and on what."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from vllm_gaudi.compile.trace import Trace
from vllm_gaudi.device.base import Graph


class Launch(NamedTuple):
    graph: Graph
    trace: Trace
    inputs: Sequence[object]
    outputs: Sequence[object]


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


def recorded(graph: Graph, trace: Trace) -> Graph:
    def launch(*inputs: object) -> Sequence[object]:
        outputs = graph(*inputs)
        _launches.get().append(Launch(graph, trace, inputs, outputs))
        return outputs

    return launch
