"""A Gaudi card or the CPU, behind the few things that the runner needs from either."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.bridge import bridge_version, choose_device
from vllm_gaudi.device.host import host_memory, keep_freed_memory
from vllm_gaudi.ops import Kernels, kernels_for
from vllm_gaudi.ops.cpu import FASTER


@dataclass(frozen=True)
class Download:
    """A copy to the host that may still be under way."""

    tensor: Tensor
    arrived: Callable[[], None] | None = None

    def wait(self) -> np.ndarray:
        if self.arrived:
            self.arrived()
        return self.tensor.numpy()


class Device:
    type: ClassVar[str]
    collectives: ClassVar[str]  # the torch.distributed backend
    compiles_per_shape: ClassVar[bool]  # whether one traced graph is compiled again for each new shape
    kernels: Kernels

    def compile(self, module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        """A backend for torch.compile."""
        raise NotImplementedError

    def upload(self, array: np.ndarray) -> Tensor:
        """The caller must not change `array` afterwards."""
        return torch.from_numpy(array).to(self.type, non_blocking=True)

    def upload_padded(self, array: np.ndarray, rows: int) -> Tensor:
        """One copy into the top of a fresh tensor of `rows` rows, whose rest is left unset."""
        source = torch.from_numpy(array)
        padded = torch.empty((rows, *array.shape[1:]), dtype=source.dtype, device=self.type)
        padded[: len(array)].copy_(source, non_blocking=True)
        return padded

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor)

    def synchronize(self) -> None:
        """Wait for all launched work."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        raise NotImplementedError


class Cpu(Device):
    type = "cpu"
    collectives = "gloo"
    compiles_per_shape = False
    kernels = Kernels()

    def __init__(self) -> None:
        keep_freed_memory()

    def compile(self, module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        """Runs the traced ops one by one. Inductor would add minutes to a cold start."""
        for node in module.graph.nodes:
            if node.target in FASTER and not node.kwargs:
                node.target = FASTER[node.target]
        module.recompile()
        return module.forward

    def memory(self) -> tuple[int, int]:
        return host_memory()


class Card(Device):
    """Creating one claims a card, so only workers do."""

    type = "hpu"
    collectives = "hccl"
    compiles_per_shape = True

    def __init__(self, settings: Settings) -> None:
        self.hpu = importlib.import_module("habana_frameworks.torch.hpu")
        self.generation: str = self.hpu.get_device_name()
        offered = kernels_for(self.generation, bridge_version() or "")
        self.kernels = replace(
            offered,
            sdpa=offered.sdpa and settings.fused_sdpa,
            rms_norm=offered.rms_norm and settings.fused_rms_norm,
            rotary=offered.rotary and settings.fused_rotary,
            moe=offered.moe and settings.fused_moe,
        )
        for module in ("hpex.kernels", "hpex.normalization"):  # so that no graph imports them while it is traced
            importlib.import_module(f"habana_frameworks.torch.{module}")

    def compile(self, module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        backend: Any = torch._dynamo.lookup_backend("hpu_backend")
        return backend(module, example_inputs, options={"force_static_compile": True})

    def download(self, tensor: Tensor) -> Download:
        copy = tensor.to("cpu", non_blocking=True)
        event = self.hpu.Event()
        event.record()
        return Download(copy, event.synchronize)

    def synchronize(self) -> None:
        self.hpu.synchronize()

    def memory(self) -> tuple[int, int]:
        return self.hpu.mem_get_info()

    def peak_memory(self, work: Callable[[], None]) -> int:
        """The most bytes that `work` held at once beyond what it leaves allocated."""
        self.synchronize()
        self.hpu.reset_peak_memory_stats()
        work()
        self.synchronize()
        return self.hpu.max_memory_allocated() - self.hpu.memory_allocated()


def open_device(settings: Settings) -> Device:
    return Card(settings) if choose_device(settings) == "hpu" else Cpu()
