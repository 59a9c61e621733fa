"""Cuts a mixed step's single tokens into groups, each of which one launch has room to gather."""

from collections.abc import Iterator

import numpy as np

from vllm_gaudi.cache.reach import FilledPiece, Reach
from vllm_gaudi.step.buckets import cdiv, round_up, up_to
from vllm_gaudi.step.layout import Queries, count_records, piece_sections
from vllm_gaudi.step.shapes import Piece, PieceKind
from vllm_gaudi.step.types import Spans


class DecodeGroups:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.buckets = reach.buckets

    def cut(self, singles: Spans) -> Iterator[FilledPiece]:
        """The tokens are the first of the flat batch. No single one lists more blocks than a group may."""
        block_counts = self.reach.count_blocks(singles.firsts, singles.lasts)
        list_ends = block_counts.cumsum()
        first = 0
        while first < len(singles.rows):
            list_start = list_ends[first] - block_counts[first]
            stop = int(list_ends.searchsorted(list_start + self.buckets.blocks[-1], side="right"))
            yield self._group(first, Spans(*(column[first:stop] for column in singles)))
            first = stop

    def _group(self, first: int, singles: Spans) -> FilledPiece:
        owners = np.arange(len(singles.rows))
        token_indexes = (first + owners) * self.buckets.limits.width
        block_list = self.reach.block_list(*singles)
        piece = self._piece(round_up(self.buckets.blocks, len(block_list.ids)))
        return FilledPiece(piece, [Queries(token_indexes, owners, singles.firsts), block_list])

    def _piece(self, blocks: int) -> Piece:
        return Piece(PieceKind.GROUP, self.buckets.rows[-1], blocks)

    def pieces(self) -> list[Piece]:
        longest_list = self.buckets.limits.max_rows * self.reach.most_blocks_of_single()
        return [self._piece(blocks) for blocks in up_to(self.buckets.blocks, longest_list)]

    def most_records(self, requests: int) -> int:
        fewest_in_full_group = self.buckets.blocks[-1] // self.reach.most_blocks_of_single()
        return cdiv(requests, fewest_in_full_group) * count_records(piece_sections(self.pieces()[-1]))
