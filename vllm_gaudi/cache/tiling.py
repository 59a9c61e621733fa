"""Cuts a mixed step's attention into launches of bounded size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vllm_gaudi.step.buckets import Buckets, cdiv

SHARED_TILE_AREA = 1 << 20  # up to this many query-key pairs, sharing a tile is taken to be cheaper than a launch


class Run(NamedTuple):
    """Consecutive tokens of one request."""

    row: int
    first: int  # the first token's index in the flat batch
    start: int  # its position
    length: int

    def blocks(self, block_size: int) -> int:
        return cdiv(self.start + self.length, block_size)


def decode_groups(block_counts: np.ndarray, most: int) -> list[slice]:
    """Splits decode rows into groups that list at most `most` blocks each. No single row lists more."""
    groups, first, ends = [], 0, block_counts.cumsum()
    while first < len(ends):
        stop = int(ends.searchsorted(ends[first] - block_counts[first] + most, side="right"))
        groups.append(slice(first, stop))
        first = stop
    return groups


def prefill_tiles(chunks: Iterable[Run], buckets: Buckets) -> list[list[Run]]:
    """Long chunks are cut along their queries, and short ones share a tile."""
    tiles: list[list[Run]] = []
    queries = blocks = 0
    for run in (run for chunk in chunks for run in _cut(chunk, buckets)):
        listed = run.blocks(buckets.limits.block_size)
        if not tiles or not buckets.fits_tile(queries + run.length, blocks + listed, SHARED_TILE_AREA):
            tiles.append([])
            queries = blocks = 0
        tiles[-1].append(run)
        queries, blocks = queries + run.length, blocks + listed
    return tiles


def _cut(chunk: Run, buckets: Buckets) -> Iterator[Run]:
    """The longer the context, the fewer queries go in one tile."""
    row, index, start, left = chunk
    while left:
        for size in reversed(buckets.queries):  # if none fits, the smallest is taken
            run = Run(row, index, start, min(size, left))
            if buckets.fits_tile(run.length, run.blocks(buckets.limits.block_size)):
                break
        yield run
        index, start, left = index + run.length, start + run.length, left - run.length
