"""Defines how checkpoints store one matrix. Its rows are a layer's outputs, and its columns the inputs."""

from dataclasses import dataclass

import torch

from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.ops.mxfp4 import GROUP

ALL = None


@dataclass(frozen=True)
class Stored:
    """It is one tensor of a matrix. Each of its entries covers so many rows and columns."""

    name: str
    rows: int | None = 1
    columns: int | None = 1
    dtype: torch.dtype | None = None  # None for any float
    transposed: bool = False
    split: int = 1  # an entry of the checkpoint stands for so many of ours along each axis


@dataclass(frozen=True)
class Format:
    """A weight is (code - zero) * scale. Codes and zeros of int32 hold several unsigned numbers of `bits` each."""

    codes: Stored
    scales: Stored | None = None  # without them, the codes are plain weights that are rounded to FP8 as they load
    zeros: Stored | None = None  # without them, zero is the middle of the range
    groups: Stored | None = None  # each column's group, where the groups are not runs
    optional_groups: Stored | None = None  # the same, where the config says that they are runs. It may be wrong.
    assumed_zeros: str | None = None  # a tensor of zero points that the config says are all alike
    input_scale: Stored | None = None
    bits: int = 8
    places: tuple[int, ...] | None = None  # where in an int32 each of its numbers is, unless the first is lowest
    zeros_are_one_less: bool = False
    fp8_inputs: bool = False  # whether the checkpoint means activations to be rounded to FP8
    unused: tuple[str, ...] = ()  # further tensors that it may hold

    @property
    def needed(self) -> list[Stored]:
        return [stored for stored in (self.codes, self.scales, self.zeros, self.groups, self.input_scale) if stored]

    @property
    def is_mxfp4(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def awaited(self) -> list[Stored]:
        """Gives the tensors that are read if the checkpoint has them."""
        return [*self.needed, self.optional_groups] if self.optional_groups else self.needed


Cover = tuple[int | None, int | None]  # the rows and columns that share a scale
PER_TENSOR: Cover = (ALL, ALL)
PER_CHANNEL: Cover = (1, ALL)

PLAIN = Stored("weight")
FP8_AT_LOAD = Format(PLAIN, fp8_inputs=True)


def fp8(cover: Cover, inputs: str | None, scale_name: str = "weight_scale") -> Format:
    """`inputs` is "static", "dynamic", or None where only weights are quantized."""
    static = inputs == "static"
    return Format(
        codes=Stored("weight", dtype=FP8),
        scales=Stored(scale_name, *cover),
        input_scale=Stored("input_scale", ALL, ALL) if static else None,
        fp8_inputs=inputs is not None,
        unused=() if static else ("input_scale", "input_scale_ub"),
    )


def mxfp4(codes_name: str) -> Format:
    """Its scales are exponents. Activations stay in 16 bits."""
    return Format(
        codes=Stored(codes_name, 1, 2, torch.uint8),
        scales=Stored("weight_scale", 1, GROUP, torch.uint8),
        bits=4,
        unused=("weight_shape",),
    )


def int8(cover: Cover, symmetric: bool) -> Format:
    """Describes the int8 format of compressed-tensors. Activations stay in 16 bits."""
    return Format(
        codes=Stored("weight", dtype=torch.int8),
        scales=Stored("weight_scale", *cover),
        zeros=None if symmetric else Stored("weight_zero_point", *cover, torch.int8),
        unused=("input_scale", "input_zero_point"),
    )


def packed_integers(bits: int, group: int | None, symmetric: bool, reordered: bool) -> Format:
    """Describes the packed format of compressed-tensors."""
    per_word = 32 // bits
    return Format(
        codes=Stored("weight_packed", 1, per_word, torch.int32),
        scales=Stored("weight_scale", 1, group),
        zeros=None if symmetric else Stored("weight_zero_point", per_word, group, torch.int32),
        groups=Stored("weight_g_idx", ALL, 1, torch.int32) if reordered else None,
        bits=bits,
        unused=("weight_shape", "input_scale", "input_zero_point"),
    )


def group_of(size: int) -> int | None:
    """Reads a config's group size, which is -1 for whole rows."""
    return size if size > 0 else ALL


def gptq(bits: int, group: int | None, symmetric: bool, reordered: bool, version: int) -> Format:
    per_word = 32 // bits
    groups = Stored("g_idx", ALL, 1, torch.int32)
    return Format(
        codes=Stored("qweight", 1, per_word, torch.int32, transposed=True),
        scales=Stored("scales", 1, group, transposed=True),
        zeros=None if symmetric else Stored("qzeros", per_word, group, torch.int32, transposed=True),
        groups=groups if reordered else None,
        optional_groups=groups if group and not reordered else None,
        assumed_zeros="qzeros" if symmetric else None,
        bits=bits,
        zeros_are_one_less=version == 1,
        unused=("qzeros", "g_idx"),
    )


def awq(group: int | None) -> Format:
    return Format(
        codes=Stored("qweight", 8, 1, torch.int32, transposed=True),
        scales=Stored("scales", 1, group, transposed=True),
        zeros=Stored("qzeros", 8, group, torch.int32, transposed=True),
        bits=4,
        places=(0, 4, 1, 5, 2, 6, 3, 7),
    )
