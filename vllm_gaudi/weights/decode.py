"""Brings every format's tensors to one form, a `ScaledMatrix` on the host. Nothing is rounded, but for FP8 at load."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_gaudi.ops.fp8 import FP8, FP8_MAX
from vllm_gaudi.ops.packed import ScaledMatrix
from vllm_gaudi.weights.formats import Format, Stored
from vllm_gaudi.weights.fp4 import widen_to_fp8
from vllm_gaudi.weights.share import Share


def decode(layout: Format, tensors: Mapping[str, Tensor], share: Share) -> ScaledMatrix:
    """`tensors` are as `share.cut` gives them."""
    codes = tensors[layout.codes.name]
    if layout.scales is None:
        return round_to_fp8(codes)
    rows = share.rows.length
    columns = share.columns.length
    if codes.dtype == torch.int32:
        codes = _unpack(layout, layout.codes, codes)[:rows, :columns]
    elif layout.is_mxfp4:
        codes = widen_to_fp8(codes)
    scales = tensors[layout.scales.name]

    zeros = None
    if layout.zeros:
        zeros = tensors[layout.zeros.name]
        if zeros.dtype == torch.int32:
            zeros = _unpack(layout, layout.zeros, zeros, int(layout.zeros_are_one_less))[:rows]
        zeros = zeros.expand_as(scales)

    index = layout.groups or layout.optional_groups
    groups = tensors[index.name].flatten() if index and index.name in tensors else None
    if layout.optional_groups and _are_runs(groups, layout.scales, share):
        own = share.columns.entries(layout.scales.columns)
        scales = scales[:, own]
        zeros = None if zeros is None else zeros[:, own]
        groups = None
    if (
        groups is None and layout.scales.columns and columns % layout.scales.columns and scales.shape[1] > 1
    ):  # the last is short
        groups = torch.arange(columns, dtype=torch.int32) // layout.scales.columns
    return ScaledMatrix(codes, scales, zeros, groups)


def _are_runs(groups: Tensor | None, scales: Stored, share: Share) -> bool:
    if groups is None:
        return True
    columns = torch.arange(share.columns.length, dtype=torch.int32, device=groups.device) + share.columns.start
    return torch.equal(groups, columns // (scales.columns or share.columns.whole))


def round_to_fp8(weight: Tensor) -> ScaledMatrix:
    """Rounds a matrix, with a scale for each row."""
    weight = weight.float()
    scales = weight.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny * FP8_MAX) / FP8_MAX
    return ScaledMatrix((weight / scales).to(FP8), scales)


def _unpack(layout: Format, stored: Stored, words: Tensor, increment: int = 0) -> Tensor:
    """Unpacks the codes to int8, counted from the middle of the range."""
    along_rows = stored.rows != 1
    numbers = (words.T if along_rows else words).contiguous().flatten().view(torch.uint8)
    if layout.bits == 4:
        numbers = torch.stack((numbers & 15, numbers >> 4), dim=-1)
    if layout.places:
        numbers = numbers.view(-1, len(layout.places))[:, layout.places]
    numbers = (numbers + increment) & (2**layout.bits - 1)
    signed = (numbers - 2 ** (layout.bits - 1)).view(torch.int8)  # uint8 wraps around
    return signed.view(words.shape[1], -1).T if along_rows else signed.view(words.shape[0], -1)
