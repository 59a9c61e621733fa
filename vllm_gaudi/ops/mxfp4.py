"""Defines MXFP4 weights: floats of 4 bits, two to a byte, with a power of two for each 32 of them."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.kernels import Kernels
from vllm_gaudi.ops.moe import CLAMP_LIMIT, CLAMP_SLOPE, CLAMPED, Experts, in_calls, tuning

GROUP = 32
KERNEL_DTYPE = torch.bfloat16  # the only one that the kernel is known to take, and the one that it gives


@dataclass(frozen=True)
class Mxfp4Matrix:
    codes: Tensor  # uint8 [rows, columns / 2], the first of two in the low bits
    exponents: Tensor  # uint8 [rows, columns / 32], 127 above the true ones

    def widened(self, dtype: torch.dtype) -> Tensor:
        pairs = self.codes.int()
        codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).view(*self.exponents.shape, GROUP)
        steps = (codes & 7).float()
        sizes = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * steps - 8))  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
        scales = (self.exponents.float() - 127).exp2()
        return (torch.where(codes < 8, sizes, -sizes) * scales[..., None]).flatten(1).to(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.widened(x.dtype), bias)


@dataclass(frozen=True)
class Mxfp4Experts:
    """These work as `Experts` with biases and the clamped activation do. If `fused`, the biases are in KERNEL_DTYPE.

    The kernel has no eager form, so a fused `run` must be compiled.
    """

    gate_up: list[Mxfp4Matrix]
    down: list[Mxfp4Matrix]
    gate_up_bias: list[Tensor]
    down_bias: list[Tensor]
    first: int
    fused: bool

    def widened(self, dtype: torch.dtype) -> Experts:
        gate_up = [matrix.widened(dtype) for matrix in self.gate_up]
        down = [matrix.widened(dtype) for matrix in self.down]
        return Experts(gate_up, down, CLAMPED, self.first, False, self.gate_up_bias, self.down_bias)

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels, total: int = 0) -> Tensor:
        if not self.fused:
            return self.widened(x.dtype).run(x, weights, ids, kernels, total)

        call = partial(self._call, x.to(KERNEL_DTYPE), weights.to(KERNEL_DTYPE), ids.int(), total)
        return in_calls(call, len(self.down), kernels.experts_per_call).to(x.dtype)

    def _call(self, x: Tensor, weights: Tensor, ids: Tensor, total: int, start: int, stop: int) -> Tensor:
        gate_up = self.gate_up[start:stop]
        down = self.down[start:stop]
        return torch.ops.hpu.mixture_of_experts.bias_mxfp4_fused_weights(
            x,
            ids,
            weights,
            [matrix.codes for matrix in gate_up],
            [matrix.codes for matrix in down],
            self.gate_up_bias[start:stop],
            self.down_bias[start:stop],
            [matrix.exponents for matrix in gate_up],
            [matrix.exponents for matrix in down],
            block_size=GROUP,
            permuted_weights=True,
            experts_min=self.first + start,
            experts_max=self.first + stop - 1,
            is_fp4=True,
            **{"chunk_size": 0, "total_experts": 0, **tuning(total)},
            alpha=CLAMP_SLOPE,
            limit=CLAMP_LIMIT,
        )
