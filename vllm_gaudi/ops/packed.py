"""Defines weights that stay packed in memory, and are widened for each product. Nothing else is rounded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.fp8 import Fp8BlockMatrix, Fp8Matrix, kernel_dtype
from vllm_gaudi.ops.mxfp4 import Mxfp4Matrix


@dataclass(frozen=True)
class ScaledMatrix:
    """It has a byte for each weight, which is (code - zero) * scale. Each row has a scale for each group of columns."""

    codes: Tensor  # [rows, columns], FP8 or int8
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups], int8
    groups: Tensor | None = None  # [columns]: the group of each, unless groups are equal runs

    def widened(self, dtype: torch.dtype) -> Tensor:
        if self.groups is None:
            codes = self.codes.unflatten(1, (self.scales.shape[1], -1)).float()
        else:
            codes = self.codes[..., None].float()
        if self.zeros is not None:
            codes = codes - self._spread(self.zeros)
        return (codes * self._spread(self.scales)).flatten(1).to(dtype)

    def _spread(self, by_group: Tensor) -> Tensor:
        by_group = by_group.float()
        return (by_group if self.groups is None else by_group.index_select(1, self.groups))[..., None]

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.widened(x.dtype), bias)


@dataclass(frozen=True)
class BlockMatrix:
    """Holds FP8 codes with a scale for each square block, as the kernel for such experts takes them."""

    codes: Tensor  # [rows, columns]
    scales: Tensor  # [rows / block, columns / block], bfloat16

    @property
    def block(self) -> int:
        return self.codes.shape[0] // self.scales.shape[0]

    def widened(self, dtype: torch.dtype) -> Tensor:
        by_row = self.scales[:, None].expand(-1, self.block, -1).flatten(0, 1)
        return ScaledMatrix(self.codes, by_row).widened(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.widened(x.dtype), bias)


@dataclass(frozen=True)
class Int4Matrix:
    """It has 4 bits a weight, as `convert_from_uint4` takes them: transposed, eight rows in an int32, lowest first."""

    codes: Tensor  # [columns, rows / 8]
    scales: Tensor  # [groups, rows]
    zeros: Tensor  # [groups, rows / 8]
    groups: Tensor | None
    fused: bool

    def widened(self, dtype: torch.dtype) -> Tensor:
        if not self.fused:
            return ScaledMatrix(_nibbles(self.codes).T, self.scales.T, _nibbles(self.zeros).T, self.groups).widened(
                dtype
            )
        group_index = () if self.groups is None else (self.groups,)  # older software lacks the argument
        transposed = torch.ops.hpu.convert_from_uint4.default(
            self.codes, self.scales, self.zeros, kernel_dtype(dtype), *group_index
        )
        return transposed.to(dtype).T

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.widened(x.dtype), bias)


@dataclass(frozen=True)
class Int4Rows:
    """It has 4 bits a weight, as the kernel for such experts takes them: eight columns in an int32, lowest first."""

    codes: Tensor  # [rows, columns / 8], without a sign
    scales: Tensor  # [rows, groups], bfloat16
    zeros: Tensor  # the same

    def widened(self, dtype: torch.dtype) -> Tensor:
        return ScaledMatrix(_nibbles(self.codes), self.scales, self.zeros).widened(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.widened(x.dtype), bias)


def _nibbles(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 15).flatten(1)


def bridge_offers_group_index() -> bool:
    return any(
        argument.name == "group_index" for argument in torch.ops.hpu.convert_from_uint4.default._schema.arguments
    )


Packed = ScaledMatrix | BlockMatrix | Int4Matrix | Int4Rows | Mxfp4Matrix | Fp8Matrix | Fp8BlockMatrix
Matrix = Tensor | Packed
AnyMatrix = TypeVar("AnyMatrix")


def tensors_of(matrix: object) -> list[Tensor]:
    if isinstance(matrix, Tensor):
        return [matrix]
    return [value for value in vars(matrix).values() if isinstance(value, Tensor)]


def with_each_tensor(matrix: AnyMatrix, change: Callable[[Tensor], Tensor]) -> AnyMatrix:
    """It may be traced."""
    if isinstance(matrix, Tensor):
        return change(matrix)  # type: ignore[return-value]
    kind: Any = type(matrix)
    values = [getattr(matrix, name) for name in kind.__match_args__]
    return kind(*[change(value) if isinstance(value, Tensor) else value for value in values])


def view_of(stack: AnyMatrix, index: int) -> AnyMatrix:
    """Gives one of the matrices whose tensors are stacked along a first axis."""
    return with_each_tensor(stack, lambda tensor: tensor[index].detach())
