"""Launches a compiled graph again without Dynamo, whose guards take longer than the launch itself."""

from collections.abc import Sequence

from torch import Tensor

from vllm_gaudi.compile.launch import Launch
from vllm_gaudi.compile.watch import CannotReplay, Watch, guard_tensors


class Replay:
    """It is one launch, to be repeated on other *live* tensors: those among the arguments and in the context."""

    def __init__(self, launch: Launch, live: Sequence[Tensor], result: object, watch: Watch) -> None:
        live_places = {id(tensor): place for place, tensor in enumerate(live)}
        if len(live_places) < len(live) or not watch.tensor_ids.isdisjoint(live_places):
            raise CannotReplay("one tensor reaches it in two ways")
        self.watch = watch
        self._live_match = guard_tensors(live)
        self._graph = launch.graph
        self._returns_tuple = type(result) is tuple
        self._result_places = _places_among((*launch.outputs, *live), result)

        self._fixed_inputs: list[object] = []
        self._live_inputs: list[tuple[int, int]] = []  # a place among the inputs, and one among the live tensors
        for place, value in enumerate(launch.inputs):
            if id(value) in live_places:
                self._live_inputs.append((place, live_places[id(value)]))
                self._fixed_inputs.append(None)
            elif id(value) in watch.tensor_ids or type(value) is int:  # an int is a size or a stride
                self._fixed_inputs.append(value)
            else:
                raise CannotReplay("an input of its graph is made anew for each call")

    def holds(self, live: Sequence[Tensor]) -> bool:
        """Says whether Dynamo is certain to make this same launch."""
        return self._live_match(*live) and self.watch.tensor_ids.isdisjoint(map(id, live)) and self.watch.holds()

    def __call__(self, live: Sequence[Tensor]) -> object:
        return self._result(self._graph(*self._inputs(live)), live)

    def difference(self, live: Sequence[Tensor], launches: Sequence[Launch], result: object) -> str | None:
        """Says how a call that went through Dynamo differs from what this replay would have done."""
        if [launch.graph for launch in launches] != [self._graph]:
            return "another graph"
        if not _same(self._inputs(live), launches[0].inputs):
            return "other inputs"
        if not _same(_as_tuple(self._result(launches[0].outputs, live)), _as_tuple(result)):
            return "another result"
        return None

    def _inputs(self, live: Sequence[Tensor]) -> list[object]:
        inputs = self._fixed_inputs.copy()
        for place, live_place in self._live_inputs:
            inputs[place] = live[live_place]
        return inputs

    def _result(self, outputs: Sequence[object], live: Sequence[Tensor]) -> object:
        values = (*outputs, *live)
        parts = [None if place is None else values[place] for place in self._result_places]
        return tuple(parts) if self._returns_tuple else parts[0]


def _places_among(values: Sequence[object], result: object) -> list[int | None]:
    places = {id(value): place for place, value in enumerate(values)}
    if not all(part is None or id(part) in places for part in _as_tuple(result)):
        raise CannotReplay("part of its result is made outside its graph")
    return [None if part is None else places[id(part)] for part in _as_tuple(result)]


def _as_tuple(result: object) -> tuple[object, ...]:
    return result if type(result) is tuple else (result,)


def _same(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    return len(ours) == len(theirs) and all(
        our is their or (type(our) is int and our == their) for our, their in zip(ours, theirs, strict=True)
    )
