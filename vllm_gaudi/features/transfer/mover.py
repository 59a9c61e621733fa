"""Takes pages out of the pool and puts them back, as bytes, with one launch for each dtype that the pool has."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.cache import copy_rows, slots_of_pages
from vllm_gaudi.step.buckets import round_up
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Recipe
from vllm_gaudi.step.types import ExtraLaunch

PIECE_BYTES = 128 << 20  # at most, unless the smallest piece has more
_PIECE_PAGES = (2, 4, 8, 16, 32, 64)

Contents = Sequence[np.ndarray]  # for each dtype: uint8 [pages, bytes]


class BlockMover(Part):
    """It takes pages by the scheduler's ids, since a request that is being loaded has no row."""

    when_out_of_memory = ("moving blocks of the cache", "Lower --gpu-memory-utilization")

    def __init__(self, cache: Cache, compiler: Compiler) -> None:
        self.device = compiler.device
        self._cache = cache
        self._has_fixed_sizes = self.device.compiles_per_shape
        self._gather = compiler.compile(gather_pages) if self._has_fixed_sizes else gather_pages
        self._scatter = compiler.compile(scatter_pages) if self._has_fixed_sizes else scatter_pages
        self.widths = [sum(tensor.nbytes for tensor in tensors) // cache.pages for tensors, _ in self._by_dtype()]
        self.page_bytes = sum(self.widths)
        fitting = tuple(pages for pages in _PIECE_PAGES if pages * self.page_bytes <= PIECE_BYTES)
        self._sizes = fitting or _PIECE_PAGES[:1]
        self.most_pages = self._sizes[-1]

    def padded_count(self, pages: int) -> int:
        return round_up(self._sizes, pages) if self._has_fixed_sizes else pages

    def take(self, pages: Sequence[int]) -> Callable[[], Contents]:
        """Starts the copy. Any thread may call the result, which waits for it."""
        places = self._upload_places(pages)
        downloads = [self.device.download(self._gather(*pool, places)) for pool in self._by_dtype()]
        return lambda: [each.wait_for_tensor()[: len(pages)].view(torch.uint8).numpy() for each in downloads]

    def put(self, pages: Sequence[int], contents: Contents) -> None:
        """The contents are those of `padded_count` pages, all finite. The padding goes to page 0."""
        places = self._upload_places(pages)
        for (tensors, page_slots), as_bytes in zip(self._by_dtype(), contents, strict=True):
            rows = torch.from_numpy(as_bytes).view(tensors[0].dtype).to(self.device.type, non_blocking=True)
            self._scatter(tensors, page_slots, places, rows)

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        return [ExtraLaunch(partial(self._move_padding, size), Recipe("block moves", (size,))) for size in self._sizes]

    def _move_padding(self, size: int) -> None:
        self.take([0] * size)
        self.put([0] * size, [np.zeros((size, width), np.uint8) for width in self.widths])

    def _upload_places(self, pages: Sequence[int]) -> Tensor:
        padded = np.zeros(self.padded_count(len(pages)), np.int64)
        padded[: len(pages)] = pages
        places = self._cache.block_tables[0].page_places
        return self.device.upload(padded if places is None else places[padded])

    def _by_dtype(self) -> list[tuple[tuple[Tensor, ...], tuple[int, ...]]]:
        """Gives the pool's tensors, with the slots that a page has in each."""
        pool = self._cache.pool
        dtypes = dict.fromkeys(tensor.dtype for tensor in pool)
        alike = [tuple(tensor for tensor in pool if tensor.dtype == dtype) for dtype in dtypes]
        return [(tensors, tuple(len(tensor) // self._cache.pages for tensor in tensors)) for tensors in alike]


def gather_pages(pool: tuple[Tensor, ...], page_slots: tuple[int, ...], pages: Tensor) -> Tensor:
    """Gives a row for each page, in which the tensors stand side by side. It is traced."""
    widths = _page_widths(pool, page_slots)
    parts = [tensor.view(-1, width).index_select(0, pages) for tensor, width in zip(pool, widths, strict=True)]
    return torch.cat(parts, 1)


def scatter_pages(pool: tuple[Tensor, ...], page_slots: tuple[int, ...], pages: Tensor, rows: Tensor) -> None:
    """It undoes `gather_pages`, and is traced."""
    slots = {count: slots_of_pages(pages, count) for count in sorted(set(page_slots))}
    parts = rows.split(_page_widths(pool, page_slots), 1)
    for tensor, count, part in zip(pool, page_slots, parts, strict=True):
        copy_rows(tensor, slots[count], part.reshape(-1, *tensor.shape[1:]))


def _page_widths(pool: tuple[Tensor, ...], page_slots: tuple[int, ...]) -> list[int]:
    return [count * tensor.shape[1] * tensor.shape[2] for tensor, count in zip(pool, page_slots, strict=True)]
