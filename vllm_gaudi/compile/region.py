"""Defines a compiled function. A call goes through Dynamo, unless a replay is certain to do the same."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from vllm_gaudi.compile.launch import Launch, recording
from vllm_gaudi.compile.replay import Replay
from vllm_gaudi.compile.trace import Trace
from vllm_gaudi.compile.watch import LIVE_FIELDS, CannotReplay, Watch
from vllm_gaudi.log import logger

_PLAIN = (type(None), bool, int, float, str)
_OTHER = object()  # in a key, for an argument that a key cannot describe


def mark_bucketed(tensors: Iterable[Tensor]) -> None:
    """Makes each tensor's leading axis symbolic in traces. An axis of size 1 is no bucket, and is skipped."""
    for tensor in tensors:
        if tensor.numel() > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, int(tensor.shape[0] == 1))


class Region:
    def __init__(
        self,
        function: Callable[..., object],
        compiled: Callable[..., object],
        context: Callable[[], object] | None,
        verify: bool,
    ) -> None:
        """With `verify`, each replay is made by Dynamo instead, and any difference is an error."""
        self.name: str = getattr(function, "__qualname__", type(function).__name__)
        self.replayed_calls = 0
        self._function = function
        self._compiled = compiled
        self._context = context
        self._verify = verify
        self._replays: dict[tuple[object, ...], Replay] = {}
        self._watches: dict[Trace, Watch] = {}

    def __call__(self, *args: object, **kwargs: object) -> object:
        context = self._context and self._context()
        live: list[Tensor] = []
        description = [len(args), *kwargs]
        _describe((*args, *kwargs.values()), description, live)
        if context is not None:
            _describe([field for field in vars(context).values() if isinstance(field, LIVE_FIELDS)], description, live)
        key = tuple(description)

        replay = self._replays.get(key)
        if replay is not None and replay.holds(live):
            self.replayed_calls += 1
            return self._verified(replay, live, args, kwargs) if self._verify else replay(live)

        result, launches = self._through_dynamo(live, args, kwargs)
        try:
            self._replays[key] = self._learn(key, launches, live, result, context)
        except CannotReplay as reason:
            _log_once(self.name, str(reason))
        return result

    def _through_dynamo(
        self, live: Sequence[Tensor], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[object, list[Launch]]:
        mark_bucketed(live)
        with recording() as launches:
            return self._compiled(*args, **kwargs), launches

    def _verified(
        self, replay: Replay, live: Sequence[Tensor], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        result, launches = self._through_dynamo(live, args, kwargs)
        if difference := replay.difference(live, launches, result):
            raise RuntimeError(f"A replay of {self.name} is wrong: Dynamo chose {difference}. Please report this.")
        return result

    def _learn(
        self,
        key: tuple[object, ...],
        launches: Sequence[Launch],
        live: Sequence[Tensor],
        result: object,
        context: object,
    ) -> Replay:
        if _OTHER in key:
            raise CannotReplay("an argument is neither a tensor, a tuple nor a plain value")
        if len(launches) != 1 or launches[0].trace.breaks:
            raise CannotReplay("it is not one whole graph")
        trace = launches[0].trace
        if trace.stores:
            raise CannotReplay("it changes a Python object")
        if trace not in self._watches or not self._watches[trace].holds():
            self._drop_broken_watches()
            self._watches[trace] = Watch(trace, self._function, context)
        return Replay(launches[0], live, result, self._watches[trace])

    def _drop_broken_watches(self) -> None:
        """They and their replays may be all that keeps a replaced tensor alive."""
        self._watches = {trace: watch for trace, watch in self._watches.items() if watch.holds()}
        self._replays = {key: replay for key, replay in self._replays.items() if replay.watch in self._watches.values()}


def _describe(values: Iterable[object], description: list[object], tensors: list[Tensor]) -> None:
    """Appends each value's shape, or the value itself, to `description`, and each tensor to `tensors`."""
    for value in values:
        if isinstance(value, Tensor):
            description.append(value.shape)
            tensors.append(value)
        elif type(value) is tuple:  # such as a rotary layer's cosines and sines
            description.append(len(value))
            _describe(value, description, tensors)
        elif isinstance(value, _PLAIN):
            description.append(repr(value))  # True, 1 and 1.0 are equal, but trace differently
        else:
            description.append(_OTHER)


@functools.cache
def _log_once(name: str, reason: str) -> None:
    logger.info("%s goes through Dynamo's guards, which takes more host time, because %s.", name, reason)
