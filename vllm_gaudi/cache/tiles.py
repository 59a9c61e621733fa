"""Cuts prompt chunks into tiles: some queries with all the keys that they see, under a mask of bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np

from vllm_gaudi.cache.reach import FilledPiece, Reach, spread
from vllm_gaudi.step.buckets import make_ladder, round_up, up_to, with_least_sizes
from vllm_gaudi.step.layout import Queries, count_records, piece_sections
from vllm_gaudi.step.shapes import Piece, PieceKind
from vllm_gaudi.step.types import Run

TILE_AREA = 1 << 23  # query-key pairs in one tile, which bounds its mask and scores
SHARED_TILE_AREA = 1 << 20  # up to this many, sharing a tile is taken to be cheaper than a launch
FEWEST_QUERIES = 64  # these go in one tile, whatever its area


class PrefillTiles:
    def __init__(self, reach: Reach, most_queries: int) -> None:
        self.reach = reach
        self.buckets = reach.buckets
        limits = self.buckets.limits
        # A tile computes its whole rectangle, so about four to a full step skip most of the causal mask's upper half.
        quarter_step = max(256, limits.max_tokens // 4)
        self.queries = make_ladder(FEWEST_QUERIES, min(most_queries, limits.longest_chunk, quarter_step))

    def cut(self, chunks: Iterable[Run], horizons: np.ndarray | None = None) -> list[FilledPiece]:
        """Long chunks are cut along their queries, and short ones share a tile. See `FlatBatch` for `horizons`."""
        tiles: list[list[Run]] = []
        queries = blocks = 0
        for run in (run for chunk in chunks for run in self._cut_chunk(chunk, horizons)):
            own_blocks = self._count_blocks(run, horizons)
            if not tiles or not self._fits(queries + run.length, blocks + own_blocks, SHARED_TILE_AREA):
                tiles.append([])
                queries = blocks = 0
            tiles[-1].append(run)
            queries += run.length
            blocks += own_blocks
        return [self._tile(runs, horizons) for runs in tiles]

    def _cut_chunk(self, chunk: Run, horizons: np.ndarray | None) -> Iterator[Run]:
        """The longer the context, the fewer queries go in one tile."""
        done = 0
        while done < chunk.length:
            for size in reversed(self.queries):  # if none fits, the smallest is taken
                run = chunk.part(done, size)
                if self._fits(run.length, self._count_blocks(run, horizons), TILE_AREA):
                    break
            yield run
            done += run.length

    def _count_blocks(self, run: Run, horizons: np.ndarray | None) -> int:
        last_seen = run.end - 1 if horizons is None else int(horizons[run.first_token + run.length - 1])
        return self.reach.count_blocks(run.start, last_seen)

    def _fits(self, queries: int, blocks: int, area: int) -> bool:
        context = self.buckets.context
        if queries > self.queries[-1] or blocks > context[-1]:
            return False
        return round_up(self.queries, queries) * round_up(context, blocks) * self.reach.block_size <= area

    def _tile(self, runs: list[Run], horizons: np.ndarray | None) -> FilledPiece:
        rows, first_tokens, starts, lengths = np.array(runs).T
        owners, token_indexes = spread(lengths, first_tokens)
        last_seen = token_indexes + (starts - first_tokens)[owners] if horizons is None else horizons[token_indexes]
        queries = Queries(token_indexes, owners, last_seen)
        block_list = self.reach.block_list(rows, starts, last_seen[lengths.cumsum() - 1])
        blocks = round_up(self.buckets.context, len(block_list.ids))
        return FilledPiece(Piece(PieceKind.TILE, round_up(self.queries, len(owners)), blocks), [queries, block_list])

    def pieces(self) -> list[Piece]:
        return [
            Piece(PieceKind.TILE, queries, blocks)
            for fewest_queries, queries in with_least_sizes(self.queries)
            for blocks in self.buckets.context
            if fewest_queries <= blocks * self.reach.block_size and self._can_occur(queries, blocks)
        ]

    def _can_occur(self, queries: int, blocks: int) -> bool:
        """A tile is either shared, and then small, or holds one run as `_cut_chunk` makes it."""
        if self._fits(queries, blocks, SHARED_TILE_AREA):
            return True
        one_run_sees_them = blocks in up_to(self.buckets.context, self.reach.most_blocks(queries))
        return one_run_sees_them and (queries == self.queries[0] or self._fits(queries, blocks, TILE_AREA))

    def most_records(self) -> tuple[int, int]:
        """For each chunk, and for all cuts of a step: each adds a tile, and has a smallest tile's queries before it."""
        largest = max(count_records(piece_sections(piece)) for piece in self.pieces())
        return largest, largest * (self.buckets.limits.max_tokens // self.queries[0])
