"""Defines a Gaudi card."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vllm_gaudi.config.fused_kernels import CardSetup, choose_kernels
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device, Download, Graph
from vllm_gaudi.device.bridge import bridge_version, compile_options
from vllm_gaudi.ops.fp8 import fp8_limit
from vllm_gaudi.ops.kernels import largest_fp8


class Card(Device):
    """Creating one claims a card, so only workers do."""

    type = "hpu"
    collectives = "hccl"
    compiles_per_shape = True
    fewest_rows = 8
    fewest_tokens = 64
    step_bytes = 0  # the peak of the largest step, once that is measured

    def __init__(self, settings: Settings) -> None:
        self.hpu = importlib.import_module("habana_frameworks.torch.hpu")
        for module in ("hpex.kernels", "hpex.normalization"):  # so that no graph imports them while it is traced
            importlib.import_module(f"habana_frameworks.torch.{module}")
        self._choose_kernels(self.hpu.get_device_name(), bridge_version() or "", settings)

    def _choose_kernels(self, generation: str, software: str, settings: Settings) -> None:
        self.generation = generation
        self.softmax_mode = "None" if settings.softmax == "default" else settings.softmax
        self.kernels = choose_kernels(CardSetup(generation, software, self.softmax_mode), settings.kernels_turned_off)
        self.l2_form = "fused" if self.kernels.l2_norm else "eager"
        self.fp8_limit = fp8_limit(largest_fp8(generation))

    def compile(self, module: GraphModule, example_inputs: list[object]) -> Graph:
        backend: Any = torch._dynamo.lookup_backend("hpu_backend")
        return backend(module, example_inputs, options=compile_options())

    def download(self, tensor: Tensor) -> Download:
        copy = tensor.to("cpu", non_blocking=True)  # torch pins it, so it is complete once the event is
        return Download(copy, self.mark())

    def mark(self) -> Callable[[], None] | None:
        event = self.hpu.Event()
        event.record()
        return event.synchronize

    def synchronize(self) -> None:
        self.hpu.synchronize()

    def memory(self) -> tuple[int, int]:
        return self.hpu.mem_get_info()

    def peak_memory(self, work: Callable[[], None]) -> int:
        """Gives the most bytes that `work` held at once beyond what it leaves allocated."""
        self.synchronize()
        self.hpu.reset_peak_memory_stats()
        work()
        self.synchronize()
        return self.hpu.max_memory_allocated() - self.hpu.memory_allocated()
