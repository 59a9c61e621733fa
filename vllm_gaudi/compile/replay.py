"""Launches a compiled graph again without asking Dynamo, whose guards take longer than the launch itself.

A replay is trusted only after two calls of equal shapes have run the same graph on the same inputs, apart from those
that are known to change, and have returned exactly that graph's outputs. Any other function stays with Dynamo.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


class Launch(NamedTuple):
    graph: Callable[..., Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


@dataclass
class Replay:
    graph: Callable[..., Any]
    fixed: list[Any]  # the graph's inputs, with None where a live value goes
    fills: list[tuple[int, int]]  # (place among the inputs, place among the live values)
    picks: int | tuple[int | None, ...] | None  # the result, as places among the outputs
    confirmed: bool = False

    def __call__(self, live: Sequence[Any]) -> Any:
        inputs = self.fixed.copy()
        for place, source in self.fills:
            inputs[place] = live[source]
        outputs = self.graph(*inputs)
        if isinstance(self.picks, tuple):
            return tuple([None if pick is None else outputs[pick] for pick in self.picks])
        return None if self.picks is None else outputs[self.picks]

    @classmethod
    def learn(cls, launch: Launch, live: Sequence[Any], result: Any, earlier: "Replay | None") -> "Replay | None":
        sources = {id(value): place for place, value in enumerate(live) if isinstance(value, Tensor)}
        places = {id(value): place for place, value in enumerate(launch.outputs)}
        parts = result if type(result) is tuple else (result,)
        # An output that is not returned was stored somewhere, and a part that is no output was made outside the graph.
        if places.keys() != {id(part) for part in parts if part is not None}:
            return None
        if len(sources) != sum(isinstance(value, Tensor) for value in live):  # one tensor in two places: ambiguous
            return None
        picks = tuple(places.get(id(part)) for part in parts)
        replay = cls(
            launch.graph,
            [None if id(value) in sources else value for value in launch.inputs],
            [(place, sources[id(value)]) for place, value in enumerate(launch.inputs) if id(value) in sources],
            picks if type(result) is tuple else picks[0],
        )
        replay.confirmed = earlier is not None and replay._repeats(earlier)
        return replay

    def _repeats(self, earlier: "Replay") -> bool:
        return (self.graph, self.fills, self.picks) == (earlier.graph, earlier.fills, earlier.picks) and all(
            now is then or (isinstance(now, int) and now == then)
            for now, then in zip(self.fixed, earlier.fixed, strict=True)
        )
