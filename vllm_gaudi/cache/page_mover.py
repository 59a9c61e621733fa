"""Keeps the pages that running requests hold at the start of the pool, so that reading it in place reads little else.

The scheduler hands its pages out from all over the pool, and never hears where they really are. Two pages always trade
places, so one that only the prefix cache holds keeps its contents too. The device works in order, so a step in flight
is not disturbed.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.long_lists import LongLists
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.cache import slots_of_pages
from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.step.buckets import round_up
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Recipe
from vllm_gaudi.step.types import ExtraLaunch

TRADES = (2, 8, 64)  # in a step's one launch. Any further ones wait for the next steps.


class PageMover(Part):
    def __init__(self, tables: Sequence[BlockTable], packed: BlockTable, lists: LongLists, compiler: Compiler) -> None:
        """`packed` is the table whose pages come first."""
        self._tables = tables
        self._packed = packed
        self._lists = lists
        self._device = compiler.device
        self._trade = compiler.compile(trade_pages)
        self._places = np.arange(0)  # of the scheduler's pages; empty if none ever moves

    def use(self, pool: Sequence[Tensor], pages: int) -> None:
        spans = self._lists.spans
        reads_whole_pool = spans == (pages * self._packed.blocks_per_page,)
        if reads_whole_pool or not spans:
            return
        self._pool = tuple(pool)
        self._page_slots = tuple(len(tensor) // pages for tensor in pool)
        self._places = np.arange(pages)
        for table in self._tables:
            table.page_places = self._places

    def arrange(self) -> Sequence[ExtraLaunch]:
        if not len(self._places) or self._packed.count_held() <= self._lists.longest_short:
            return ()
        is_held = np.zeros(len(self._places), bool)
        is_held[self._packed.held_pages()] = True
        is_held[0] = True  # padding's
        needed = int(is_held.sum()) * self._packed.blocks_per_page
        if not self._lists.longest_short < needed <= self._lists.spans[-1]:
            return ()
        room = round_up(self._lists.spans, needed) // self._packed.blocks_per_page
        outside = (room + is_held[room:].nonzero()[0])[-TRADES[-1] :]
        if not len(outside):
            return ()
        inside = (~is_held).nonzero()[0][: len(outside)]

        moved = np.arange(len(self._places))
        moved[outside] = inside
        moved[inside] = outside
        self._places[:] = moved[self._places]
        for table in self._tables:
            table.follow(moved)
        sources = np.concatenate((outside, inside))
        return [self._launch(round_up(TRADES, len(outside)), sources, moved[sources])]

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        none = np.arange(0)
        return [self._launch(trades, none, none) for trades in TRADES] if len(self._places) else ()

    def _launch(self, trades: int, sources: np.ndarray, targets: np.ndarray) -> ExtraLaunch:
        moves = np.zeros((2 * trades, 2), np.int64)  # padding moves page 0 onto itself
        moves[: len(sources), 0] = sources
        moves[: len(targets), 1] = targets
        return ExtraLaunch(partial(self._run, moves), Recipe("page trades", (trades,)))

    def _run(self, moves: np.ndarray) -> None:
        self._trade(self._pool, self._page_slots, self._device.upload(moves))


def trade_pages(pool: tuple[Tensor, ...], page_slots: tuple[int, ...], moves: Tensor) -> None:
    """`moves` has a page and its new place in each row. It is traced."""
    slots = {count: [slots_of_pages(pages, count) for pages in moves.unbind(1)] for count in sorted(set(page_slots))}
    for tensor, count in zip(pool, page_slots, strict=True):
        sources, targets = slots[count]
        tensor.index_copy_(0, targets, gather_rows(tensor, sources))
