"""Cuts one rank's share out of a checkpoint's tensors, while they are still packed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.errors import StartupError
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.weights.formats import Format, Stored

_SPLITS = (2, 4, 8)  # of a block along each axis. Any finer, and the scales would take much memory.


class Span(NamedTuple):
    """Says what this rank keeps on one axis of a checkpoint's matrix."""

    start: int
    length: int
    whole: int

    @classmethod
    def of_rank(cls, length: int, whole: int, rank: int, ranks: int) -> "Span":
        """Where there are fewer shares than ranks, neighbours keep the same one."""
        return cls(rank * (whole // length) // ranks * length, length, whole)

    def entries(self, cover: int | None) -> slice:
        """Gives the span's entries in a tensor whose entries each cover so many."""
        if cover is None:
            return slice(0, 1)
        return slice(self.start // cover, -(-(self.start + self.length) // cover))

    def all_entries(self, cover: int | None) -> int:
        return 1 if cover is None else -(-self.whole // cover)

    def uncut(self) -> "Span":
        return Span(0, self.whole, self.whole)


class Share(NamedTuple):
    rows: Span
    columns: Span

    def whole_shape(self, stored: Stored) -> tuple[int, int]:
        """Gives the tensor's shape as the checkpoint has it."""
        rows, columns = (cover and cover * stored.split for cover in (stored.rows, stored.columns))
        shape = (self.rows.all_entries(rows), self.columns.all_entries(columns))
        return shape[::-1] if stored.transposed else shape


def in_whole_blocks(name: str, layout: Format, shares: Sequence[Share], advice: str) -> Format:
    """Gives a format in which no share cuts a block. An FP8 block may be split, since each part can keep its scale."""
    if not (cut_block := _cut_block(layout, shares)):
        return layout
    scales = layout.scales
    if layout.codes.dtype == FP8 and scales and scales.rows and scales.columns:
        for split in (each for each in _SPLITS if not (scales.rows % each or scales.columns % each)):
            finer = replace(scales, rows=scales.rows // split, columns=scales.columns // split, split=split)
            if not _cut_block(replace(layout, scales=finer), shares):
                return replace(layout, scales=finer)
    raise StartupError(f"Tensor parallel would cut a quantization block of {name}: {cut_block}. {advice}")


def _cut_block(layout: Format, shares: Sequence[Share]) -> str | None:
    for share, stored in product(shares, layout.needed):
        columns = None if layout.groups and _is_read_by_group(layout, stored) else stored.columns
        for span, cover, axis in ((share.rows, stored.rows, "outputs"), (share.columns, columns, "inputs")):
            if cover and span.length < span.whole and span.length % cover:
                return (
                    f"each rank gets {span.length} of its {span.whole} {axis}, and {stored.name} has blocks of {cover}"
                )
    return None


def cut(name: str, layout: Format, stored: Stored, tensor: Tensor, share: Share) -> Tensor:
    """Gives a copy of the share, with rows first. Scales come out in float32, one for each row."""
    if stored is layout.scales and layout.codes.dtype in (FP8, torch.uint8) and tensor.dtype == torch.uint8:
        tensor = tensor.view(torch.float8_e8m0fnu).float()  # each byte is an exponent
    else:
        _require_dtype(name, stored, tensor)
    if stored is layout.scales and stored.rows is None and tensor.numel() > 1:  # some checkpoints do not say so
        stored = Stored(stored.name, 1, stored.columns)
    shape = share.whole_shape(stored)
    if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
        raise StartupError(
            f"{name}.{stored.name} has the shape {list(tensor.shape)}, but the checkpoint's config implies "
            f"{list(shape)}. Download or quantize the model again."
        )
    tensor = tensor.reshape(shape)
    tensor = tensor.T if stored.transposed else tensor
    if stored.split > 1:
        tensor = tensor.repeat_interleave(stored.split, 0).repeat_interleave(stored.split, 1)

    columns = share.columns.uncut() if _is_read_by_group(layout, stored) else share.columns
    tensor = tensor[:, columns.entries(stored.columns)]
    if stored is not layout.scales:
        return tensor[share.rows.entries(stored.rows)].clone()
    rows = torch.arange(share.rows.start, share.rows.start + share.rows.length)
    return tensor.float()[rows // (stored.rows or share.rows.whole)]


def _is_read_by_group(layout: Format, stored: Stored) -> bool:
    """If it is, any column may need any group's entry."""
    return bool(layout.groups or layout.optional_groups) and stored in (layout.scales, layout.zeros)


def _require_dtype(name: str, stored: Stored, tensor: Tensor) -> None:
    fits = tensor.is_floating_point() if stored.dtype is None else tensor.dtype == stored.dtype
    if not fits:
        raise StartupError(
            f"{name}.{stored.name} is of {tensor.dtype}, but the checkpoint's config implies "
            f"{stored.dtype or 'a float type'}. Download or quantize the model again."
        )
