"""Compiles functions so that one trace serves every bucket."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
import torch._dynamo
from torch import Tensor

from vllm_gaudi.compile.launch import recorded
from vllm_gaudi.compile.region import Region, mark_bucketed
from vllm_gaudi.compile.trace import current_trace
from vllm_gaudi.device.base import Device, Graph

Function = TypeVar("Function", bound=Callable[..., object])
_TRACE_LIMIT = 1 << 14  # past Dynamo's default limit a function would silently run eagerly


def count_traces() -> int:
    """Says how many graphs Dynamo has traced in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def share(*tensors: Tensor) -> None:
    """Prepares tensors that a layer's graph holds and that other graphs take as arguments.

    The first such call would mark them as bucketed, after which newer torch traces the layers again.
    """
    mark_bucketed(tensors)


class Compiler:
    def __init__(self, device: Device, enabled: bool = True, verify_replay: bool = False) -> None:
        self.device = device
        self.enabled = enabled
        self.verify_replay = verify_replay
        self._index_ranges: dict[tuple[int, str], Tensor] = {}
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _TRACE_LIMIT)
        config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, _TRACE_LIMIT)
        config.skip_tensor_guards_with_matching_dict_tags = False  # a shortcut that misses `weight.data = other`
        config.fake_tensor_cache_enabled = False  # with symbolic sizes, it takes a quarter of a trace on torch 2.14

    def compile(self, function: Function, context: Callable[[], object] | None = None) -> Function:
        """`context` gives the frozen object from which the function reads tensors that change with each step."""
        if not self.enabled:
            return cast(Function, self.device.uncompiled(function))
        compiled = torch.compile(function, dynamic=False, backend=self._backend)
        return cast(Function, Region(function, compiled, context, self.verify_replay))

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Gives zeros on the device, for a layer's graph to write and other graphs to take as an argument."""
        zeros = torch.zeros(*shape, dtype=dtype, device=self.device.type)
        share(zeros)
        return zeros

    def index_range(self, size: int, axis: str) -> Tensor:
        """Gives 0, 1, ... size - 1 on the device, which is how a graph is told a bucket's size.

        Each axis has its own, since Dynamo traces anew when two inputs happen to be the same tensor.
        """
        indexes = self._index_ranges.get((size, axis))
        if indexes is None:
            indexes = self.device.upload(np.arange(size))
            self._index_ranges[size, axis] = indexes
        return indexes

    def _backend(self, module: torch.fx.GraphModule, example_inputs: list[object]) -> Graph:
        trace = current_trace(module)
        return recorded(self.device.compile(module, example_inputs), trace)
