"""Cuts a long run of one request into a causal diagonal and slices of the keys before it.

Unlike tiles, these mask few pairs of queries and keys, and gather each key once. Results are merged on the device.
"""

from collections.abc import Iterator

import numpy as np

from vllm_gaudi.cache.reach import FilledPiece, Reach
from vllm_gaudi.ops import BlockList
from vllm_gaudi.step.buckets import SMALLEST, cdiv, round_up, up_to
from vllm_gaudi.step.layout import LongRun, count_records, piece_sections
from vllm_gaudi.step.shapes import Piece, PieceKind
from vllm_gaudi.step.types import Run

FEWEST_QUERIES = 512  # fewer would leave the kernel waiting for keys
MOST_QUERIES = 8192
QUERY_STEP = 1024
SMALLEST_AREA = 1 << 22  # up to this many query-key pairs, tiles pad less
SMALLEST_SLICE = 1024  # keys
SLICE_FACTORS = (1, 2, 4, 8)

_DIAGONAL_QUERIES = tuple(range(QUERY_STEP, MOST_QUERIES + 1, QUERY_STEP))
_SLICE_QUERIES = (FEWEST_QUERIES, *_DIAGONAL_QUERIES)


def is_long(length: int, end: int) -> bool:
    return length >= FEWEST_QUERIES and length * end > SMALLEST_AREA


class LongRuns:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.buckets = reach.buckets
        smallest = max(SMALLEST, cdiv(SMALLEST_SLICE, reach.block_size))
        self.slice_blocks = tuple(smallest * factor for factor in SLICE_FACTORS)

    def cut(self, chunks: list[Run]) -> tuple[list[FilledPiece], list[Run]]:
        """The pieces of the long runs, and the runs that are left for tiles."""
        pieces: list[FilledPiece] = []
        short_runs = []
        for chunk in chunks:
            for done in range(0, chunk.length, MOST_QUERIES):
                run = chunk.part(done, MOST_QUERIES)
                if is_long(run.length, run.end):
                    pieces += self._cut_run(run)
                else:
                    short_runs.append(run)
        return pieces, short_runs

    def _cut_run(self, run: Run) -> Iterator[FilledPiece]:
        """The diagonal comes first, since each slice is merged into what is there."""
        record = LongRun([run.first_token], [run.length], [run.start])
        yield FilledPiece(Piece(PieceKind.DIAGONAL, round_up(_DIAGONAL_QUERIES, run.length), 0), [record])

        queries = round_up(_SLICE_QUERIES, run.length)
        places = np.arange(cdiv(run.start, self.reach.block_size))
        while len(places):
            blocks = self._sizes_for(len(places))[-1]
            own = places[:blocks]
            block_list = BlockList(self.reach.block_table.ids[run.row, own], 0, own * self.reach.block_size)  # type: ignore[arg-type]
            yield FilledPiece(Piece(PieceKind.SLICE, queries, blocks), [record, block_list])
            places = places[blocks:]

    def _sizes_for(self, blocks: int) -> list[int]:
        """Those that `blocks` can fill with less padding than the smallest slice."""
        return [size for size in self.slice_blocks if size < blocks + self.slice_blocks[0]]

    def pieces(self) -> list[list[Piece]]:
        limits = self.buckets.limits
        if not is_long(limits.longest_chunk, limits.max_length):
            return []
        diagonals = [Piece(PieceKind.DIAGONAL, size, 0) for size in up_to(_DIAGONAL_QUERIES, limits.longest_chunk)]
        slices = [
            Piece(PieceKind.SLICE, queries, blocks)
            for queries in up_to(_SLICE_QUERIES, limits.longest_chunk)
            for blocks in self._sizes_for(limits.blocks_per_request)
        ]
        return [diagonals, slices]

    def most_records(self) -> int:
        limits = self.buckets.limits
        largest = Piece(PieceKind.SLICE, MOST_QUERIES, self.slice_blocks[-1])
        pieces_per_run = limits.blocks_per_request // largest.blocks + len(self.slice_blocks) + 1
        return limits.max_tokens // FEWEST_QUERIES * pieces_per_run * count_records(piece_sections(largest))
