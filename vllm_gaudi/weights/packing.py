"""Chooses the form in which a device keeps a quantized matrix. The work is done on the host, which then uploads it."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from vllm_gaudi.ops.fp8 import FP8, FP8_MAX, Fp8BlockMatrix, Fp8Matrix, kernel_dtype
from vllm_gaudi.ops.mxfp4 import Mxfp4Matrix
from vllm_gaudi.ops.packed import (
    BlockMatrix,
    Int4Matrix,
    Int4Rows,
    Matrix,
    Packed,
    ScaledMatrix,
    bridge_offers_group_index,
    with_each_tensor,
)
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.fp4 import narrow_to_pairs


@dataclass(frozen=True)
class Packing:
    device: str
    dtype: torch.dtype  # of activations
    stays_packed: bool = False
    fp8_limit: float = FP8_MAX
    fp8_kernel: bool = False
    int4_kernel: bool = False
    int4_experts: bool = False  # whether this is for the 4-bit kernel of experts
    mxfp4_kernel: bool = False
    stacks: bool = False  # whether a layer's experts are kept in one stack
    block_kernel: Literal["product", "experts"] | None = None  # the one that may take block scales
    round_blocks_again: bool = False  # to one scale a row

    @property
    def stretch(self) -> float:
        """Says by how much a checkpoint's scales grow on this device."""
        return FP8_MAX / self.fp8_limit

    @property
    def host(self) -> str:
        """Says where the work is done. Weights that will have no contents need none on the way either."""
        return "meta" if self.device == "meta" else "cpu"

    def __call__(self, layout: Format, matrix: ScaledMatrix, input_scale: Tensor | None = None) -> Matrix:
        if not self.stays_packed:
            return self.plain(matrix.widened(self.dtype))
        if layout.is_mxfp4:
            exponents = matrix.scales.to(torch.float8_e8m0fnu).view(torch.uint8)
            return self._upload(Mxfp4Matrix(narrow_to_pairs(matrix.codes), exponents))
        fits_int4_experts = matrix.groups is None and matrix.codes.shape[1] % 8 == 0 and self.dtype == torch.bfloat16
        if layout.bits == 4 and self.int4_experts and fits_int4_experts:
            return self._upload(_as_int4_rows(matrix))
        if layout.bits == 4 and len(matrix.codes) % 8 == 0:
            return self._upload(self._as_int4(matrix))
        if matrix.codes.dtype != FP8:
            return self._upload(replace(matrix, scales=matrix.scales.to(kernel_dtype(self.dtype))))
        in_blocks = layout.scales is not None and layout.scales.columns is not None
        if self.fp8_kernel and layout.fp8_inputs and (self.round_blocks_again or not in_blocks):
            return self._upload(self._for_fp8_kernel(matrix, input_scale))
        matrix = self._within_limit(matrix)
        by_block = _block_scales(layout, matrix) if self.block_kernel else None
        if by_block is None:
            return self._upload(matrix)
        if self.block_kernel == "product" and layout.fp8_inputs and input_scale is None:
            return self._upload(Fp8BlockMatrix(matrix.codes.T, by_block.T, self.fp8_limit))
        if self.block_kernel == "experts" and self.dtype == torch.bfloat16:  # the only dtype that it is known to take
            return self._upload(BlockMatrix(matrix.codes, by_block.bfloat16()))
        return self._upload(matrix)

    def plain(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype).contiguous().to(self.device)

    def _as_int4(self, matrix: ScaledMatrix) -> Int4Matrix:
        zeros = torch.zeros_like(matrix.scales, dtype=torch.int8) if matrix.zeros is None else matrix.zeros
        return Int4Matrix(
            codes=_pack_nibbles(matrix.codes.T),
            scales=matrix.scales.T.to(kernel_dtype(self.dtype)),
            zeros=_pack_nibbles(zeros.T),
            groups=matrix.groups,
            fused=self.int4_kernel and (matrix.groups is None or bridge_offers_group_index()),
        )

    def _for_fp8_kernel(self, matrix: ScaledMatrix, input_scale: Tensor | None) -> Fp8Matrix:
        """A row takes the greatest scale of its blocks. That block keeps its bits, and the others are rounded again."""
        stretch = self.stretch
        scales = matrix.scales.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny) * stretch
        unchanged = torch.equal(scales, matrix.scales)
        codes = matrix.codes if unchanged else replace(matrix, scales=matrix.scales / scales).widened(FP8)
        return Fp8Matrix(
            codes, scales.flatten(), None if input_scale is None else input_scale * stretch, self.fp8_limit
        )

    def _within_limit(self, matrix: ScaledMatrix) -> ScaledMatrix:
        stretch = self.stretch
        if stretch == 1:
            return matrix
        return replace(matrix, codes=(matrix.codes.float() / stretch).to(FP8), scales=matrix.scales * stretch)

    def _upload(self, matrix: Packed) -> Packed:
        return with_each_tensor(matrix, lambda tensor: tensor.contiguous().to(self.device))


def _block_scales(layout: Format, matrix: ScaledMatrix) -> Tensor | None:
    """Gives a scale for each block, if the matrix is made of whole, square ones. Stacked projections may not be."""
    size = layout.scales.columns if layout.scales and layout.scales.rows == layout.scales.columns else None
    rows, columns = matrix.codes.shape
    if size is None or rows % size or columns % size:
        return None
    by_block = matrix.scales.unflatten(0, (-1, size))
    return by_block[:, 0] if torch.equal(by_block, by_block[:, :1].expand_as(by_block)) else None


def copy_of(matrix: Matrix) -> Matrix:
    return with_each_tensor(matrix, Tensor.clone)


def _as_int4_rows(matrix: ScaledMatrix) -> Int4Rows:
    zeros = torch.zeros_like(matrix.scales) if matrix.zeros is None else matrix.zeros.expand_as(matrix.scales)
    return Int4Rows(_pack_nibbles(matrix.codes), matrix.scales.bfloat16(), (zeros + 8).bfloat16())


def _pack_nibbles(signed: Tensor) -> Tensor:
    """Eight neighbours on the last axis, each from -8 to 7, become one int32."""
    pairs = (signed + 8).contiguous().view(-1, 2).view(torch.uint8)
    return (pairs[:, 0] | (pairs[:, 1] << 4)).view(torch.int32).view(len(signed), -1)
