"""Compiles functions so that one trace serves every bucket, and launches them with little host time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch._dynamo
from torch import Tensor

from vllm_gaudi.compile.replay import Launch, Replay
from vllm_gaudi.device.base import Device

_TRACE_LIMIT = 1 << 14  # past Dynamo's default limit a function would silently run eagerly
_PLAIN = (type(None), bool, int, float, str)


def traces() -> int:
    """How many graphs Dynamo has traced in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def mark_bucketed(values: Iterable[Any]) -> None:
    """Make each tensor's leading axis symbolic in traces. An axis of size 1 is no bucket, and is skipped."""
    for value in values:
        if isinstance(value, Tensor) and value.numel() > 1:
            torch._dynamo.maybe_mark_dynamic(value, int(value.shape[0] == 1))


class Compiler:
    def __init__(self, device: Device, enabled: bool = True) -> None:
        self.device, self.enabled = device, enabled
        self.launches: list[Launch] = []  # those of the innermost call that is going through Dynamo
        self._regions: list[Region] = []
        self._rulers: dict[tuple[int, str], Tensor] = {}
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _TRACE_LIMIT)
        config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, _TRACE_LIMIT)

    def compile(self, function: Callable[..., Any], state: Callable[[], Sequence[Any]] = tuple) -> Callable[..., Any]:
        """`state` lists what the function reads, besides its arguments, that changes from step to step."""
        if not self.enabled:
            return function
        self._regions.append(Region(torch.compile(function, dynamic=False, backend=self._backend), state, self))
        return self._regions[-1]

    def forget_launches(self) -> None:
        """Call after replacing a tensor that compiled functions read."""
        for region in self._regions:
            region.replays.clear()

    def ruler(self, size: int, axis: str) -> Tensor:
        """0, 1, ... size - 1 on the device: how a graph is told a bucket's size.

        Each axis has its own, since Dynamo traces anew when two inputs happen to be the same tensor.
        """
        ruler = self._rulers.get((size, axis))
        if ruler is None:
            ruler = self._rulers[size, axis] = self.device.upload(np.arange(size))
        return ruler

    def _backend(self, module: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        graph = self.device.compile(module, example_inputs)

        def launch(*inputs: Any) -> Any:
            outputs = graph(*inputs)
            self.launches.append(Launch(graph, inputs, outputs))
            return outputs

        return launch


class Region:
    """A compiled function. Calls go through Dynamo's guards until the launch for their shapes is known."""

    def __init__(self, compiled: Callable[..., Any], state: Callable[[], Sequence[Any]], compiler: Compiler) -> None:
        self.compiled, self.state, self.compiler = compiled, state, compiler
        self.replays: dict[tuple[Any, ...], Replay | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        live: list[Any] = []
        for value in (*args, *kwargs.values(), *self.state()):
            live += value if type(value) is tuple else (value,)  # such as a rotary layer's cosines and sines
        key = (*[x.shape if isinstance(x, Tensor) else x if isinstance(x, _PLAIN) else ... for x in live], *kwargs)
        known = self.replays.get(key)
        if known and known.confirmed:
            return known(live)

        mark_bucketed(live)
        outer, self.compiler.launches = self.compiler.launches, []
        try:
            result = self.compiled(*args, **kwargs)
        finally:
            launches, self.compiler.launches = self.compiler.launches, outer
        # After a graph break part of a function runs in Python, which a replay would skip.
        if len(launches) == 1 and ... not in key and not torch._dynamo.utils.counters["graph_break"]:
            self.replays[key] = Replay.learn(launches[0], live, result, known)
        return result
