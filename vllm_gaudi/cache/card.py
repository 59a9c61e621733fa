"""The cache on a card, where every size is a recipe: attention reads padded block lists from the step buffer."""

from collections.abc import Sequence

from vllm_gaudi.cache import slices
from vllm_gaudi.cache.groups import DecodeGroups
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.paged import AttentionPlan, DraftingPlan, PagedCache
from vllm_gaudi.cache.pieces import PieceAttention
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.reach import FilledPiece, Reach
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.cache.tiles import PrefillTiles
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import BlockList
from vllm_gaudi.step.buckets import SMALLEST, Buckets, round_up, with_least_sizes
from vllm_gaudi.step.shapes import DecodeShape, MixedShape, Piece, Shape
from vllm_gaudi.step.types import FlatBatch, Spans


class Cutter:
    """Cuts a mixed step's attention into pieces, for one kind of layer."""

    def __init__(self, reach: Reach, slices_offered: bool) -> None:
        rule = reach.rule
        limits = reach.buckets.limits
        # The kernel for slices knows none of these.
        plain = not (rule.window or rule.chunk or rule.soft_cap or rule.large_scores)
        sliced = slices_offered and plain and slices.is_long(limits.longest_chunk, limits.max_length)
        self.reach = reach
        self.groups = DecodeGroups(reach)
        self.tiles = PrefillTiles(reach, slices.FEWEST_QUERIES if sliced else limits.max_tokens)
        self.long_runs = slices.LongRuns(reach) if sliced else None

    def cut(self, batch: FlatBatch) -> list[FilledPiece]:
        long_pieces: list[FilledPiece] = []
        horizons = batch.horizons if self.reach.rule.ahead else None
        runs = list(batch.chunks)
        if self.long_runs:
            with_images = [run for run in runs if horizons is not None and batch.looks_ahead(run)]
            long_pieces, runs = self.long_runs.cut([run for run in runs if run not in with_images])
            runs += with_images  # a diagonal is causal
        return [*self.groups.cut(batch.singles), *self.tiles.cut(runs, horizons), *long_pieces]

    def pieces(self) -> list[list[Piece]]:
        """All that can occur, by family."""
        return [self.groups.pieces(), self.tiles.pieces(), *(self.long_runs.pieces() if self.long_runs else ())]

    def most_records(self) -> int:
        """A request has either a single token or a chunk, so this tries each split between the two."""
        limits = self.reach.buckets.limits
        per_chunk, for_cuts = self.tiles.most_records()
        most_chunks = min(limits.max_rows, limits.max_tokens // 2)
        splits = (
            self.groups.most_records(limits.max_rows - chunks) + chunks * per_chunk for chunks in range(most_chunks + 1)
        )
        return max(splits) + for_cuts + (self.long_runs.most_records() if self.long_runs else 0)


class CardCache(PagedCache):
    def __init__(
        self,
        layers: Sequence[LayerAttention],
        buckets: Buckets,
        compiler: Compiler,
        groups: Sequence[CacheGroup] = (),
        state: RowState | None = None,
    ) -> None:
        super().__init__(layers, buckets, compiler.device, groups, state)
        reaches = [Reach(self.specs[lane.kind].rule, self.block_tables[lane.group], buckets) for lane in self.lanes]
        self._lane_cutters = [Cutter(reach, self.device.attends_in_slices) for reach in reaches]
        # The lanes of one kind differ only in their blocks' ids, so its first gives the sizes for all.
        kinds = [lane.kind for lane in self.lanes]
        self._first_lanes = [kinds.index(kind) for kind in range(len(self.specs))]
        self.cutters = [self._lane_cutters[lane] for lane in self._first_lanes]
        self.reaches = [cutter.reach for cutter in self.cutters]

        self._lay_out([max(cutter.most_records(), buckets.blocks[-1]) for cutter in self.cutters])
        self._connect(
            [
                PieceAttention(kind, spec, self.layout, compiler, sliced=cutter.long_runs is not None)
                for kind, (spec, cutter) in enumerate(zip(self.specs, self.cutters, strict=True))
            ]
        )

    def _plan_attention(self, batch: FlatBatch) -> AttentionPlan:
        return self._plan_decode(batch) or self._plan_mixed(batch)

    def _plan_decode(self, batch: FlatBatch) -> AttentionPlan | None:
        """None if the step has a chunk, or lists more blocks than one launch may gather."""
        if batch.chunks:
            return None
        buckets = self.buckets
        block_lists = [cutter.reach.block_list(*batch.singles) for cutter in self._lane_cutters]
        longest = max(len(block_list.ids) for block_list in block_lists)
        if longest > buckets.blocks[-1]:
            return None
        rows = round_up(buckets.rows, len(batch.singles.rows))
        lengths = self._list_lengths(rows, round_up(buckets.blocks, longest))
        shape = DecodeShape(rows * batch.width, buckets.for_samples(batch.num_samples), lengths)
        return AttentionPlan(shape, [[block_list] for block_list in block_lists], [])

    def _list_lengths(self, rows: int, longest: int) -> tuple[int, ...]:
        """A window's list follows from the row bucket, so it adds no axis."""
        return tuple(min(longest, max(SMALLEST, rows * reach.most_blocks_of_single())) for reach in self.reaches)

    def _plan_mixed(self, batch: FlatBatch) -> AttentionPlan:
        by_lane = [cutter.cut(batch) for cutter in self._lane_cutters]
        shape = MixedShape(
            tokens=round_up(self.buckets.tokens, batch.num_tokens),
            samples=self.buckets.for_samples(batch.num_samples),
            pieces=tuple(tuple(filled.piece for filled in by_lane[lane]) for lane in self._first_lanes),
        )
        records = [[section for filled in pieces for section in filled.records] for pieces in by_lane]
        return AttentionPlan(shape, records, [])

    def _plan_drafting(self, spans: Spans) -> DraftingPlan:
        """A list that one launch cannot gather is cut short. The last rows then draft blindly, which harms nothing."""
        buckets = self.buckets
        whole_lists = (reach.block_list(*spans) for reach in self.reaches)
        block_lists = [BlockList(*(column[: buckets.blocks[-1]] for column in each)) for each in whole_lists]
        rows = round_up(buckets.rows, len(spans.rows))
        longest = round_up(buckets.blocks, max(len(block_list.ids) for block_list in block_lists))
        return DraftingPlan((rows, *self._list_lengths(rows, longest)), block_lists, [])

    def _attention_shapes(self) -> list[list[Shape]]:
        no_pieces = ((),) * len(self.cutters)
        families: list[list[Shape]] = [[MixedShape(tokens, 0, no_pieces) for tokens in self.buckets.tokens]]
        for kind, cutter in enumerate(self.cutters):
            families += [[self._only(kind, piece) for piece in pieces] for pieces in cutter.pieces()]
        width = self.buckets.limits.width
        return [*families, [DecodeShape(rows * width, 0, tuple(lists)) for rows, *lists in self._decode_sizes()]]

    def _only(self, kind: int, piece: Piece) -> MixedShape:
        pieces = tuple((piece,) if other == kind else () for other in range(len(self.cutters)))
        return MixedShape(self.buckets.tokens[0], 0, pieces)

    def _decode_sizes(self) -> list[tuple[int, ...]]:
        most_per_row = max(reach.most_blocks_of_single() for reach in self.reaches)
        return [
            (rows, *self._list_lengths(rows, blocks))
            for fewest_rows, rows in with_least_sizes(self.buckets.rows)
            for fewest_blocks, blocks in with_least_sizes(self.buckets.blocks)
            if fewest_rows <= blocks and fewest_blocks <= rows * most_per_row
        ]
