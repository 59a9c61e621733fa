"""Defines the few things that the runner needs from a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from vllm_gaudi.ops import Kernels
from vllm_gaudi.ops.fp8 import FP8_MAX
from vllm_gaudi.ops.l2_norm import L2Form
from vllm_gaudi.ops.prefill_attention import SoftmaxMode

Graph = Callable[..., Sequence[object]]  # as a backend of torch.compile gives it


@dataclass(frozen=True)
class Download:
    """It is a copy to the host that may still be under way."""

    tensor: Tensor
    arrived: Callable[[], None] | None = None

    def wait(self) -> np.ndarray:
        return self.wait_for_tensor().numpy()

    def wait_for_tensor(self) -> Tensor:
        if self.arrived:
            self.arrived()
        return self.tensor


class Device:
    type: ClassVar[str]
    collectives: ClassVar[str]  # the torch.distributed backend
    compiles_per_shape: ClassVar[bool]  # whether one traced graph is compiled again for each new shape
    # Smaller steps than these take no less time, so they need no buckets of their own.
    fewest_rows: ClassVar[int]
    fewest_tokens: ClassVar[int]
    generation = ""  # of a card
    kernels: Kernels
    softmax_mode: SoftmaxMode = "None"
    l2_form: L2Form = "plain"  # of a delta net's norm, for prompts
    fp8_limit = FP8_MAX  # see `ops.fp8.fp8_limit`

    def compile(self, module: GraphModule, example_inputs: list[object]) -> Graph:
        """This is the device's backend for torch.compile."""
        raise NotImplementedError

    def uncompiled(self, function: Callable[..., object]) -> Callable[..., object]:
        """Gives what runs in place of a function's graph while compiling is off."""
        return function

    def upload(self, array: np.ndarray) -> Tensor:
        """The caller must not change `array` afterwards."""
        return torch.from_numpy(array).to(self.type, non_blocking=True)

    def upload_padded(self, array: np.ndarray, rows: int) -> Tensor:
        """Makes one copy into the top of a fresh tensor of `rows` rows, whose rest is left unset."""
        source = torch.from_numpy(array)
        padded = torch.empty((rows, *array.shape[1:]), dtype=source.dtype, device=self.type)
        padded[: len(array)].copy_(source, non_blocking=True)
        return padded

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor)

    def mark(self) -> Callable[[], None] | None:
        """Gives a function that waits for the work launched so far, or None if this device queues no work."""
        return None

    def synchronize(self) -> None:
        """Waits for all launched work."""

    def memory(self) -> tuple[int, int]:
        """Gives free and total bytes."""
        raise NotImplementedError
