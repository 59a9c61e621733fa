"""Takes pages out of the pool and puts them back, as bytes, with one launch for each strip.

A *strip* is the pool's tensors of one dtype and one number of heads. Its row for a page holds the first head of all
those tensors, then the second, and so on. So a server that has fewer heads on a rank finds its own in one run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.bounds import BOUND, bounded
from vllm_gaudi.ops.cache import copy_rows, slots_of_pages
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.step.buckets import round_up
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Recipe
from vllm_gaudi.step.types import ExtraLaunch

PIECE_BYTES = 128 << 20  # at most, unless the smallest piece has more
_PIECE_PAGES = (2, 4, 8, 16, 32, 64)

Contents = Sequence[np.ndarray]  # for each strip: uint8 [pages, bytes]


class Strip(NamedTuple):
    members: tuple[int, ...]  # their places in the pool
    page_slots: tuple[int, ...]  # of each member
    width: int  # in bytes


class BlockMover(Part):
    """It takes pages by the scheduler's ids, since a request that is being loaded has no row."""

    when_out_of_memory = ("moving blocks of the cache", "Lower --gpu-memory-utilization")

    def __init__(self, cache: Cache, compiler: Compiler, from_outside: bool = False) -> None:
        """What comes `from_outside` is bounded, as all is that enters the cache."""
        self.device = compiler.device
        self._cache = cache
        self._from_outside = from_outside
        self._has_fixed_sizes = self.device.compiles_per_shape
        self._gather = compiler.compile(gather_pages) if self._has_fixed_sizes else gather_pages
        self._scatter = compiler.compile(scatter_pages) if self._has_fixed_sizes else scatter_pages
        self.strips = _strips_of(cache.pool, cache.pages)
        self.widths = [strip.width for strip in self.strips]
        self.page_bytes = sum(self.widths)
        fitting = tuple(pages for pages in _PIECE_PAGES if pages * self.page_bytes <= PIECE_BYTES)
        self._sizes = fitting or _PIECE_PAGES[:1]
        self.most_pages = self._sizes[-1]

    def padded(self, pool: Contents, rows: Sequence[int]) -> Contents:
        """Copies the rows out for `put`. The padding repeats them, since unused ones hold anything."""
        repeated = np.resize(np.array(rows, np.int64), self._padded_count(len(rows)))
        return [stored.take(repeated, 0) for stored in pool]

    def take(self, pages: Sequence[int]) -> Callable[[], Contents]:
        """Starts the copy. Any thread may call the result, which waits for it."""
        places = self._upload_places(pages)
        gathered = (self._gather(self._tensors(strip), strip.page_slots, places) for strip in self.strips)
        downloads = list(map(self.device.download, gathered))
        return lambda: [each.wait_for_tensor()[: len(pages)].view(torch.uint8).numpy() for each in downloads]

    def put(self, pages: Sequence[int], contents: Contents) -> None:
        """The contents are `padded`. The padding goes to page 0."""
        places = self._upload_places(pages)
        for strip, as_bytes in zip(self.strips, contents, strict=True):
            tensors = self._tensors(strip)
            dtype = tensors[0].dtype
            rows = torch.from_numpy(as_bytes).view(dtype).to(self.device.type, non_blocking=True)
            bound = self.device.fp8_limit if dtype == FP8 else BOUND
            self._scatter(tensors, strip.page_slots, places, rows, bound if self._from_outside else None)

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        return [ExtraLaunch(partial(self._move_padding, size), Recipe("block moves", (size,))) for size in self._sizes]

    def _move_padding(self, size: int) -> None:
        self.take([0] * size)
        self.put([0] * size, [np.zeros((size, width), np.uint8) for width in self.widths])

    def _padded_count(self, pages: int) -> int:
        return round_up(self._sizes, pages) if self._has_fixed_sizes else pages

    def _upload_places(self, pages: Sequence[int]) -> Tensor:
        padded = np.zeros(self._padded_count(len(pages)), np.int64)
        padded[: len(pages)] = pages
        places = self._cache.block_tables[0].page_places
        return self.device.upload(padded if places is None else places[padded])

    def _tensors(self, strip: Strip) -> tuple[Tensor, ...]:
        return tuple(self._cache.pool[member] for member in strip.members)


def _strips_of(pool: Sequence[Tensor], pages: int) -> list[Strip]:
    alike: dict[tuple[torch.dtype, int], list[int]] = {}
    for member, tensor in enumerate(pool):
        alike.setdefault((tensor.dtype, tensor.shape[1]), []).append(member)
    return [
        Strip(
            members=tuple(members),
            page_slots=tuple(len(pool[member]) // pages for member in members),
            width=sum(pool[member].nbytes for member in members) // pages,
        )
        for members in alike.values()
    ]


def gather_pages(tensors: tuple[Tensor, ...], page_slots: tuple[int, ...], pages: Tensor) -> Tensor:
    """Gives a strip's row for each page. It is traced."""
    parts = []
    for tensor, slots in zip(tensors, page_slots, strict=True):
        _, heads, head_size = tensor.shape
        taken = tensor.view(-1, slots * heads * head_size).index_select(0, pages)
        parts.append(taken.view(-1, slots, heads, head_size).transpose(1, 2).flatten(2))
    return torch.cat(parts, 2).flatten(1)


def scatter_pages(
    tensors: tuple[Tensor, ...], page_slots: tuple[int, ...], pages: Tensor, rows: Tensor, bound: float | None
) -> None:
    """It undoes `gather_pages`, and is traced."""
    if bound is not None:
        rows = bounded(rows.bfloat16() if rows.dtype == FP8 else rows, bound).to(rows.dtype)
    heads = tensors[0].shape[1]
    slots = {count: slots_of_pages(pages, count) for count in sorted(set(page_slots))}
    head_widths = [count * tensor.shape[2] for tensor, count in zip(tensors, page_slots, strict=True)]
    parts = rows.unflatten(1, (heads, -1)).split(head_widths, 2)
    for tensor, count, part in zip(tensors, page_slots, parts, strict=True):
        copy_rows(tensor, slots[count], part.unflatten(2, (count, -1)).transpose(1, 2).flatten(0, 1))
