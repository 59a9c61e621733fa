"""Compiles functions so that one trace serves every bucket."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch._dynamo
from torch import Tensor

from vllm_gaudi.device import Device

_TRACE_LIMIT = 1 << 14  # past Dynamo's default limit a function would silently run eagerly


def traces() -> int:
    """How many graphs Dynamo has traced in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def mark_bucketed(values: Iterable[Any]) -> None:
    """Make each tensor's leading axis symbolic in traces. Leading axes of size 1 are not bucketed, and are skipped."""
    for value in values:
        if isinstance(value, Tensor) and value.dim():
            torch._dynamo.maybe_mark_dynamic(value, int(value.dim() > 1 and value.shape[0] == 1))


class Compiler:
    def __init__(self, device: Device, enabled: bool = True) -> None:
        self.device = device
        self.enabled = enabled
        self.tracing = True  # marks matter only to a new trace, so a finished warm-up turns them off
        self._rulers: dict[tuple[int, str], Tensor] = {}
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _TRACE_LIMIT)
        config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, _TRACE_LIMIT)

    def compile(self, function: Callable[..., Any], bucketed: slice = slice(0)) -> Callable[..., Any]:
        """`bucketed` picks the arguments whose leading axis is a bucket, positional ones first."""
        if not self.enabled:
            return function
        compiled = torch.compile(function, dynamic=False, **self.device.compiler)

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.tracing:
                mark_bucketed((*args, *kwargs.values())[bucketed])
            return compiled(*args, **kwargs)

        return call

    def ruler(self, size: int, axis: str) -> Tensor:
        """0, 1, ... size - 1 on the device: how a graph is told a bucket's size.

        Each axis has its own, since Dynamo traces anew when two inputs happen to be the same tensor.
        """
        ruler = self._rulers.get((size, axis))
        if ruler is None:
            ruler = self._rulers[size, axis] = self.device.upload(np.arange(size))
            mark_bucketed([ruler])
        return ruler
