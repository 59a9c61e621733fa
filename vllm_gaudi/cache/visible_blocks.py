"""Says which blocks one attention type has to read. With a window, those before it are never listed."""

from typing import Any

import numpy as np

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.ops import AttentionRule, BlockList
from vllm_gaudi.step.buckets import Buckets, cdiv
from vllm_gaudi.step.layout import Column

Positions = Any  # an int, or an array of them


class VisibleBlocks:
    def __init__(self, rule: AttentionRule, block_table: BlockTable, buckets: Buckets) -> None:
        self.rule = rule
        self.block_table = block_table
        self.buckets = buckets
        self.block_size = block_table.block_size

    def first_block(self, position: Positions) -> Positions:
        """Gives the place in its request's table of the first block that a query sees."""
        first_seen = 0
        if self.rule.chunk:
            first_seen = position - position % self.rule.chunk
        if self.rule.window:
            first_seen = np.maximum(first_seen, position - self.rule.window + 1)
        return first_seen // self.block_size

    def count_blocks(self, first_query: Positions, last_query: Positions) -> Positions:
        return last_query // self.block_size + (1 - self.first_block(first_query))

    def most_blocks(self, queries: int) -> int:
        """Gives the most blocks that so many consecutive queries can see."""
        limits = self.buckets.limits
        keys = (
            queries
            - 1
            + self.rule.ahead
            + min(self.rule.window or limits.max_length, self.rule.chunk or limits.max_length)
        )
        return min(limits.blocks_per_request, cdiv(keys - 1, self.block_size) + 1)

    def most_blocks_of_decode(self) -> int:
        return self.most_blocks(self.buckets.limits.span)

    def block_list(
        self, rows: np.ndarray, first_queries: np.ndarray, last_queries: np.ndarray, skipped: Positions = 0
    ) -> BlockList:
        """Gives the visible blocks as arrays, but for the first `skipped`. Entry i of the arguments is owner i."""
        counts = self.count_blocks(first_queries, last_queries) - skipped
        owners, places = spread(counts, self.first_block(first_queries) + skipped)
        return BlockList(self.block_table.ids[rows[owners], places], owners, places * self.block_size)


def spread(counts: np.ndarray, firsts: Positions) -> tuple[Column, Column]:
    """For counts (2, 3) and firsts (0, 7), it gives the owners 0 0 1 1 1 and the places 0 1 7 8 9."""
    owners = np.arange(len(counts)).repeat(counts)
    shifts = counts.cumsum() - counts - firsts
    return owners, np.arange(len(owners)) - shifts[owners]
