"""Cuts prompt chunks into tiles: some queries with all the keys that they see, under a mask of bounded size.

Layers with a window, a soft cap or large scores take tiles for all their chunks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from vllm_gaudi.cache.kernels.kernel import CallGraph, FilledCall, Kernel, LayerTensors, PlainLayer, Workspace
from vllm_gaudi.cache.visible_blocks import VisibleBlocks, spread
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import prefill_attention
from vllm_gaudi.ops.partial import with_sinks
from vllm_gaudi.ops.sliced_attention import attend_to_tile
from vllm_gaudi.step.buckets import make_ladder, round_up, up_to, with_least_sizes
from vllm_gaudi.step.layout import BLOCKS, QUERIES, Queries, count_records, offset_after
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch, Run

TILE_AREA = 1 << 23  # query-key pairs in one tile, which bounds its mask and scores
SHARED_TILE_AREA = 1 << 20  # up to this many, sharing a tile is taken to be cheaper than a launch
FEWEST_QUERIES = 64  # these go in one tile, whatever its area

TILE = CallType("prefill tile", lambda queries, blocks: [(QUERIES, queries), (BLOCKS, blocks)])


class PrefillTiles(Kernel):
    def __init__(self, visible: VisibleBlocks, most_queries: int) -> None:
        super().__init__(visible)
        limits = self.buckets.limits
        self._area = max(SHARED_TILE_AREA, TILE_AREA // limits.key_divisor)
        # A tile computes its whole rectangle, so about four to a full step skip most of the causal mask's upper half.
        quarter_step = max(256, limits.max_tokens // 4)
        self.queries = make_ladder(FEWEST_QUERIES, min(most_queries, limits.longest_chunk, quarter_step))

    def plan(self, batch: FlatBatch) -> tuple[list[FilledCall], FlatBatch]:
        """Long chunks are cut along their queries, and short ones share a tile."""
        last_visible = batch.last_visible if self.visible.rule.ahead else None
        tiles: list[list[Run]] = []
        queries = blocks = 0
        for run in (run for chunk in batch.chunks for run in self._cut_chunk(chunk, last_visible)):
            own_blocks = self._count_blocks(run, last_visible)
            if not tiles or not self._fits(queries + run.length, blocks + own_blocks, SHARED_TILE_AREA):
                tiles.append([])
                queries = blocks = 0
            tiles[-1].append(run)
            queries += run.length
            blocks += own_blocks
        return [self._tile(runs, last_visible) for runs in tiles], replace(batch, chunks=())

    def _cut_chunk(self, chunk: Run, last_visible: np.ndarray | None) -> Iterator[Run]:
        """The longer the context, the fewer queries go in one tile."""
        done = 0
        while done < chunk.length:
            for size in reversed(self.queries):  # if none fits, the smallest is taken
                run = chunk.slice(done, size)
                if self._fits(run.length, self._count_blocks(run, last_visible), self._area):
                    break
            yield run
            done += run.length

    def _count_blocks(self, run: Run, last_visible: np.ndarray | None) -> int:
        last_seen = run.end - 1 if last_visible is None else int(last_visible[run.first_token + run.length - 1])
        return self.visible.count_blocks(run.start, last_seen)

    def _fits(self, queries: int, blocks: int, area: int) -> bool:
        context = self.buckets.context
        if queries > self.queries[-1] or blocks > context[-1]:
            return False
        return round_up(self.queries, queries) * round_up(context, blocks) * self.visible.block_size <= area

    def _tile(self, runs: list[Run], last_visible: np.ndarray | None) -> FilledCall:
        rows, first_tokens, starts, lengths = np.array(runs).T
        owners, token_indexes = spread(lengths, first_tokens)
        last_seen = (
            token_indexes + (starts - first_tokens)[owners] if last_visible is None else last_visible[token_indexes]
        )
        queries = Queries(token_indexes, owners, last_seen)
        block_list = self.visible.block_list(rows, starts, last_seen[lengths.cumsum() - 1])
        blocks = round_up(self.buckets.context, len(block_list.ids))
        return FilledCall(KernelCall(TILE, round_up(self.queries, len(owners)), blocks), [queries, block_list])

    def families(self) -> list[list[KernelCall]]:
        return [self._every_tile()]

    def _every_tile(self) -> list[KernelCall]:
        return [
            KernelCall(TILE, queries, blocks)
            for fewest_queries, queries in with_least_sizes(self.queries)
            for blocks in self.buckets.context
            if fewest_queries <= blocks * self.visible.block_size and self._can_occur(queries, blocks)
        ]

    def _can_occur(self, queries: int, blocks: int) -> bool:
        """A tile is either shared, and then small, or holds one run as `_cut_chunk` makes it."""
        if self._fits(queries, blocks, SHARED_TILE_AREA):
            return True
        one_run_sees_them = blocks in up_to(self.buckets.context, self.visible.most_blocks(queries))
        return one_run_sees_them and (queries == self.queries[0] or self._fits(queries, blocks, self._area))

    def most_records(self, decodes: int, chunks: int) -> int:
        """Each chunk may need a tile. Each cut adds one, and has a smallest tile's queries before it."""
        return self._records_of_largest * (chunks + self.buckets.limits.max_tokens // self.queries[0])

    @cached_property
    def _records_of_largest(self) -> int:
        return max(count_records(tile.sections()) for tile in self._every_tile())

    def graphs(self) -> Mapping[CallType, CallGraph]:
        return {TILE: self._attend_tile}

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        super().connect(space, compiler)
        rule = space.rule
        self._fused = compiler.device.kernels.sdpa
        self._has_sums = compiler.device.kernels.sdpa_slices and not (rule.large_scores or rule.soft_cap or rule.ahead)

    # What follows is traced.

    def _attend_tile(self, plain: PlainLayer, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        layer = LayerTensors(*plain)
        buffer = layer.buffer
        sinks = layer.weights().sinks
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        token_indexes, owners, positions = QUERIES.read(buffer, query_records)
        query = layer.absorbed_queries(token_indexes)
        cache = self.space.cache_of(layer)
        blocks = BLOCKS.read(buffer, block_records)
        rule = self.space.rule
        softmax_mode = self.space.softmax_mode
        if sinks is not None and self._has_sums:
            tile = attend_to_tile(query, positions, owners, cache, blocks, rule, softmax_mode)
            output = with_sinks(tile, sinks).output
        else:
            last_visible = None
            if rule.ahead:  # the records then hold these in place of the queries' own positions
                last_visible = positions
                positions = self.space.positions_of(buffer, token_indexes)
            output = prefill_attention(
                query,
                positions,
                owners,
                cache,
                blocks,
                rule,
                fused=self._fused,
                softmax_mode=softmax_mode,
                sinks=sinks,
                last_visible=last_visible,
            )
        self.space.finish(token_indexes, layer.weights().projected(output))
        return offset_after(block_records)
