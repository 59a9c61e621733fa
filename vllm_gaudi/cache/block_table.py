"""Defines the host's record of which cache blocks hold each request."""

from collections.abc import Sequence

import numpy as np

from vllm_gaudi.ops.cache import PADDING_BLOCK, BlockList
from vllm_gaudi.step.buckets import Limits
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Request


class BlockTable(Part):
    def __init__(self, limits: Limits, blocks_per_page: int = 1) -> None:
        self.blocks_per_page = blocks_per_page
        self.page_places: np.ndarray | None = None  # if pages move: where in the pool each of the scheduler's is
        self.block_size = limits.block_size
        self.ids = np.zeros((limits.max_rows, limits.blocks_per_request), np.int32)
        self._room = np.zeros(limits.max_rows, np.int64)  # in tokens

    def admit(self, row: int, request: Request) -> None:
        assert not self._room[row], f"row {row} still has blocks"

    def release(self, row: int) -> None:
        self._room[row] = 0

    def extend(self, row: int, pages: Sequence[int]) -> None:
        """Blocks past the longest request's are never used, and are dropped.

        The scheduler never says which blocks a window has freed. They stay listed here, and nothing reads them.
        """
        count = self.blocks_per_page
        if self.page_places is not None:
            pages = self.page_places[list(pages)].tolist()
        block_ids = [page * count + place for page in pages for place in range(count)] if count > 1 else pages
        space = self.ids[row, self._room[row] // self.block_size :][: len(block_ids)]
        space[:] = block_ids[: len(space)]
        self._room[row] += len(space) * self.block_size

    def count_held(self) -> int:
        return int(self._room.sum()) // self.block_size

    def held_pages(self) -> np.ndarray:
        """Gives the page of each block of each row."""
        counts = self._room // self.block_size
        in_use = self.ids[:, : counts.max()]
        return in_use[np.arange(in_use.shape[1]) < counts[:, None]] // self.blocks_per_page

    def follow(self, moved: np.ndarray) -> None:
        """What was in page i of the pool is now in page `moved[i]`."""
        by_block = (moved[:, None] * self.blocks_per_page + np.arange(self.blocks_per_page)).flatten()
        in_use = self.ids[:, : self._room.max() // self.block_size]
        in_use[:] = by_block[in_use]

    def last_positions(self, rows: np.ndarray) -> np.ndarray:
        """Gives each row's last position that has a block."""
        return self._room[rows] - 1

    def near(self, rows: np.ndarray, positions: np.ndarray, count: int) -> BlockList:
        """Gives arrays that list `count` blocks for each row, from that of its position on.

        Those that it lacks are padding.
        """
        starts = (positions[:, None] // self.block_size + np.arange(count)) * self.block_size
        present = starts < self._room[rows, None]
        ids = self.ids[rows[:, None], present * starts // self.block_size]
        _, _, padding_start = PADDING_BLOCK
        return BlockList(ids.flatten(), 0, np.where(present, starts, padding_start).flatten())  # type: ignore[arg-type]

    def slot_mapping(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        assert (positions < self._room[rows]).all(), "a token has no block"
        places, offsets = np.divmod(positions, self.block_size)
        return self.ids[rows, places] * self.block_size + offsets
