"""Defines the card's FP8 cast and product. The format is e4m3, which ends at 448, or at 240 on Gaudi 2."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_LEAST_PEAK = 1e-12  # so that a row of zeros has a scale


def fp8_limit(fp8_max: float) -> float:
    """Gives where a checkpoint's 448 lands on a card. The two differ by a power of two, so numbers keep their bits."""
    return FP8_MAX if fp8_max >= FP8_MAX else FP8_MAX / 2


def bridge_offers(op: str, overload: str = "default") -> bool:
    return hasattr(getattr(torch.ops.hpu, op, None), overload)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """The FP8 and 4-bit kernels know no float16."""
    return torch.float32 if dtype == torch.float16 else dtype


@dataclass(frozen=True)
class Fp8Matrix:
    """Holds a weight for the card's FP8 kernels, which round their input to FP8 too."""

    codes: Tensor  # [rows, columns]
    scales: Tensor  # [rows], float32
    input_scale: Tensor | None  # [], float32. Without one each token gets its own, so neighbours never matter.
    limit: float

    def widened(self, dtype: torch.dtype) -> Tensor:
        return (self.codes.float() * self.scales[:, None]).to(dtype)

    def round_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Gives [tokens, columns] in FP8, and the scale that restores it."""
        return rounded(x, self.input_scale, self.limit)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dim() != 2:  # only then, since a view that enters a collective costs further recipes
            return self.linear(x.reshape(-1, x.shape[-1]), bias).reshape(*x.shape[:-1], -1)
        return _product(*self.round_input(x), self.codes, self.scales, bias, x.dtype, transposed=True)


@dataclass(frozen=True)
class Fp8BlockMatrix:
    """Holds a weight with a scale for each square block. Each token's input gets a scale for each block of columns.

    It is kept transposed, so that the codes and the scales have the same axes, whichever the kernel goes by.
    """

    codes: Tensor  # [columns, rows]
    scales: Tensor  # [columns / block, rows / block], float32
    limit: float

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dim() != 2:
            return self.linear(x.reshape(-1, x.shape[-1]), bias).reshape(*x.shape[:-1], -1)
        codes, scales = rounded(x.unflatten(1, (self.scales.shape[0], -1)), None, self.limit)
        return _product(codes.flatten(1), scales.flatten(1), self.codes, self.scales, bias, x.dtype, transposed=False)


def rounded(x: Tensor, scale: Tensor | None, limit: float) -> tuple[Tensor, Tensor]:
    """Gives the codes and their scale. Without a given one, each vector on the last axis gets its own."""
    x = x.to(kernel_dtype(x.dtype))
    if scale is None:
        scale = x.abs().amax(-1, keepdim=True).float().clamp(min=_LEAST_PEAK) / limit
    codes, _ = torch.ops.hpu.cast_to_fp8_v2.default(x, scale.reciprocal(), False, False, FP8)
    return codes, scale


def product_of_codes(left: Tensor, right: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    """Multiplies FP8 tensors that have the same batch axes. Their scales are left to the caller."""
    return _product(left, None, right, None, None, dtype, transposed)


def _product(
    inputs: Tensor,
    input_scales: Tensor | None,
    weights: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
) -> Tensor:
    output = torch.ops.hpu.fp8_gemm_v2.default(
        inputs,
        False,  # trans_A
        weights,
        transposed,
        None,  # D, a sum to add to
        kernel_dtype(dtype),
        input_scales,
        weight_scales,
        None if bias is None else bias.to(kernel_dtype(dtype)),
        False,  # accumulate
    )
    return output.to(dtype)
