"""Cuts a mixed step's single tokens into groups, each of which one launch has room to gather."""

from collections.abc import Iterator

import numpy as np

from vllm_gaudi.cache.reach import FilledPiece, Reach
from vllm_gaudi.step.buckets import cdiv, round_up, up_to
from vllm_gaudi.step.layout import Queries, count_records, piece_sections
from vllm_gaudi.step.shapes import Piece, PieceKind


class DecodeGroups:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.buckets = reach.buckets

    def cut(self, rows: np.ndarray, positions: np.ndarray) -> Iterator[FilledPiece]:
        """The tokens are the first of the flat batch. No single one lists more blocks than a group may."""
        block_counts = self.reach.count_blocks(positions, positions)
        list_ends = block_counts.cumsum()
        first = 0
        while first < len(rows):
            list_start = list_ends[first] - block_counts[first]
            stop = int(list_ends.searchsorted(list_start + self.buckets.blocks[-1], side="right"))
            yield self._group(first, rows[first:stop], positions[first:stop])
            first = stop

    def _group(self, first_token: int, rows: np.ndarray, positions: np.ndarray) -> FilledPiece:
        owners = np.arange(len(rows))
        block_list = self.reach.block_list(rows, positions, positions)
        piece = self._piece(round_up(self.buckets.blocks, len(block_list.ids)))
        return FilledPiece(piece, [Queries(first_token + owners, owners, positions), block_list])

    def _piece(self, blocks: int) -> Piece:
        return Piece(PieceKind.GROUP, self.buckets.rows[-1], blocks)

    def pieces(self) -> list[Piece]:
        longest_list = self.buckets.limits.max_rows * self.reach.most_blocks(1)
        return [self._piece(blocks) for blocks in up_to(self.buckets.blocks, longest_list)]

    def most_records(self, requests: int) -> int:
        fewest_in_full_group = self.buckets.blocks[-1] // self.reach.most_blocks(1)
        return cdiv(requests, fewest_in_full_group) * count_records(piece_sections(self.pieces()[-1]))
