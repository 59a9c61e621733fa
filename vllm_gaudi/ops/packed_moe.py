"""Experts whose weights stay packed."""

from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from vllm_gaudi.ops.fp8 import Fp8Matrix
from vllm_gaudi.ops.kernels import Kernels
from vllm_gaudi.ops.moe import FUSED_ACTIVATIONS, Experts, in_calls, tuning, with_routing
from vllm_gaudi.ops.mxfp4 import GROUP, Mxfp4Matrix
from vllm_gaudi.ops.packed import BlockMatrix, Int4Matrix, Int4Rows, ScaledMatrix

Widenable = Tensor | ScaledMatrix | BlockMatrix | Int4Matrix | Int4Rows | Mxfp4Matrix
Form = TypeVar("Form")


@dataclass(frozen=True)
class PackedExperts(Generic[Form]):
    """These work as `Experts` do."""

    gate_up: list[Form]
    down: list[Form]
    activation: str
    first: int
    weight_on_input: bool


class _OnOwnKernel(PackedExperts[Form]):
    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels, total: int = 0) -> Tensor:
        def run_rows(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            return in_calls(partial(self._call, x, weights, ids, total), len(self.down), kernels.experts_per_call)

        return with_routing(run_rows, x, weights, ids, self.weight_on_input)

    def _call(self, x: Tensor, weights: Tensor, ids: Tensor, total: int, start: int, stop: int) -> Tensor:
        raise NotImplementedError


class WidenedExperts(PackedExperts[Widenable]):
    """They are widened for each call, and run on the 16-bit kernel."""

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels, total: int = 0) -> Tensor:
        gate_up = [_widened(matrix, x.dtype) for matrix in self.gate_up]
        down = [_widened(matrix, x.dtype) for matrix in self.down]
        experts = Experts(gate_up, down, self.activation, self.first, self.weight_on_input)
        return experts.run(x, weights, ids, kernels, total)


def _widened(matrix: Widenable, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.widened(dtype).contiguous()


class BlockExperts(_OnOwnKernel[BlockMatrix]):
    """They run on the kernel that takes FP8 weights with block scales.

    Activations stay in bfloat16.
    """

    def _call(self, x: Tensor, weights: Tensor, ids: Tensor, total: int, start: int, stop: int) -> Tensor:
        gate_up = self.gate_up[start:stop]
        down = self.down[start:stop]
        return torch.ops.hpu.mixture_of_experts.fp8_fused_weights_blockwise(
            x,
            ids,
            weights,
            [matrix.codes for matrix in gate_up],
            [matrix.codes for matrix in down],
            [matrix.scales for matrix in gate_up],
            [matrix.scales for matrix in down],
            down[0].block,
            True,  # permuted_weights
            FUSED_ACTIVATIONS[self.activation],
            self.first + start,
            self.first + stop - 1,  # the kernel's range is inclusive
            **tuning(total),
        )


class Fp8Experts(PackedExperts[Fp8Matrix]):
    """They run on the FP8 kernel.

    It rounds the input once, so the first expert's input scale serves all.
    """

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels, total: int = 0) -> Tensor:
        def run_rows(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            codes, scale = self.gate_up[0].round_input(x)
            weights = weights.bfloat16()  # the kernel is only known to take, and to give, this dtype

            def call(start: int, stop: int) -> Tensor:
                return self._call(codes, scale, weights, ids, total, start, stop)

            return in_calls(call, len(self.down), kernels.experts_per_call).to(x.dtype)

        return with_routing(run_rows, x, weights, ids, self.weight_on_input)

    def _call(
        self, codes: Tensor, scale: Tensor, weights: Tensor, ids: Tensor, total: int, start: int, stop: int
    ) -> Tensor:
        gate_up = self.gate_up[start:stop]
        down = self.down[start:stop]
        overloads = torch.ops.hpu.mixture_of_experts
        if down[0].input_scale is None:
            kernel = overloads.fp8_fused_weights_dynamic
            input_scales: tuple[object, ...] = (scale,)
        else:
            kernel = overloads.fp8_fused_weights
            input_scales = (scale, [matrix.input_scale for matrix in down])
        return kernel(
            codes,
            ids,
            weights,
            [matrix.codes for matrix in gate_up],
            [matrix.codes for matrix in down],
            *input_scales,
            [matrix.scales for matrix in gate_up],
            [matrix.scales for matrix in down],
            True,  # permuted_weights
            FUSED_ACTIVATIONS[self.activation],
            self.first + start,
            self.first + stop - 1,  # the kernel's range is inclusive
            **tuning(total),
        )


class Int4Experts(_OnOwnKernel[Int4Rows]):
    """They run on the kernel that widens only those that are chosen.

    It has no eager form, so `run` must be compiled.
    """

    def _call(self, x: Tensor, weights: Tensor, ids: Tensor, total: int, start: int, stop: int) -> Tensor:
        gate_up = self.gate_up[start:stop]
        down = self.down[start:stop]
        return torch.ops.hpu.mixture_of_experts.int4_fused_weights(
            x,
            ids,
            weights,
            [matrix.codes for matrix in gate_up],
            [matrix.codes for matrix in down],
            [matrix.scales for matrix in gate_up],
            [matrix.scales for matrix in down],
            [matrix.zeros for matrix in gate_up],
            [matrix.zeros for matrix in down],
            permuted_weights=True,
            activation=FUSED_ACTIVATIONS[self.activation],
            experts_min=self.first + start,
            experts_max=self.first + stop - 1,
            is_signed=False,
            **tuning(total),
        )


class PlainMxfp4Experts(_OnOwnKernel[Mxfp4Matrix]):
    """They have no biases, and take bfloat16. Their kernel has no eager form, so `run` must be compiled."""

    def _call(self, x: Tensor, weights: Tensor, ids: Tensor, total: int, start: int, stop: int) -> Tensor:
        gate_up = self.gate_up[start:stop]
        down = self.down[start:stop]
        return torch.ops.hpu.mixture_of_experts.mxfp4_fused_weights(
            x,
            ids.int(),
            weights,
            [matrix.codes for matrix in gate_up],
            [matrix.codes for matrix in down],
            [matrix.exponents for matrix in gate_up],
            [matrix.exponents for matrix in down],
            block_size=GROUP,
            permuted_weights=True,
            activation=FUSED_ACTIVATIONS[self.activation],
            experts_min=self.first + start,
            experts_max=self.first + stop - 1,
            is_fp4=True,
            **{"chunk_size": 0, "total_experts": 0, **tuning(total)},
        )
