"""The cache on a card, where every size is a recipe: attention reads padded block lists from the step buffer."""

from collections.abc import Sequence

from vllm_gaudi.cache import slices
from vllm_gaudi.cache.groups import DecodeGroups
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.paged import AttentionPlan, PagedCache
from vllm_gaudi.cache.pieces import PieceAttention
from vllm_gaudi.cache.reach import FilledPiece, Reach
from vllm_gaudi.cache.tiles import PrefillTiles
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.buckets import SMALLEST, Buckets, round_up, with_least_sizes
from vllm_gaudi.step.layout import Layout
from vllm_gaudi.step.shapes import DecodeShape, MixedShape, Piece, Shape
from vllm_gaudi.step.types import FlatBatch


class Cutter:
    """Cuts a mixed step's attention into pieces, for one kind of layer."""

    def __init__(self, reach: Reach, slices_offered: bool) -> None:
        rule = reach.rule
        limits = reach.buckets.limits
        plain = not (rule.window or rule.chunk or rule.soft_cap)  # the kernel for slices knows none of these
        sliced = slices_offered and plain and slices.is_long(limits.longest_chunk, limits.max_length)
        self.reach = reach
        self.groups = DecodeGroups(reach)
        self.tiles = PrefillTiles(reach, slices.FEWEST_QUERIES if sliced else limits.max_tokens)
        self.long_runs = slices.LongRuns(reach) if sliced else None

    def cut(self, batch: FlatBatch) -> list[FilledPiece]:
        long_pieces: list[FilledPiece] = []
        runs = list(batch.chunks)
        if self.long_runs:
            long_pieces, runs = self.long_runs.cut(runs)
        return [*self.groups.cut(batch.single_rows, batch.single_positions), *self.tiles.cut(runs), *long_pieces]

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
    def __init__(self, layers: Sequence[LayerAttention], buckets: Buckets, compiler: Compiler) -> None:
        super().__init__(layers, buckets, compiler.device)
        self.reaches = [Reach(spec.rule, self.block_table, buckets) for spec in self.specs]
        self.cutters = [Cutter(reach, self.device.attends_in_slices) for reach in self.reaches]
        most_records = [max(cutter.most_records(), buckets.blocks[-1]) for cutter in self.cutters]
        self.layout = Layout(buckets, most_records)
        self._connect(
            [
                PieceAttention(kind, spec, self.layout, compiler, sliced=cutter.long_runs is not None)
                for kind, (spec, cutter) in enumerate(zip(self.specs, self.cutters, strict=True))
            ]
        )

    def plan(self, batch: FlatBatch) -> AttentionPlan:
        return self._plan_decode(batch) or self._plan_mixed(batch)

    def _plan_decode(self, batch: FlatBatch) -> AttentionPlan | None:
        """None if the step has a chunk, or lists more blocks than one launch may gather."""
        if batch.chunks:
            return None
        buckets = self.buckets
        positions = batch.single_positions
        block_lists = [reach.block_list(batch.single_rows, positions, positions) for reach in self.reaches]
        longest = max(len(block_list.ids) for block_list in block_lists)
        if longest > buckets.blocks[-1]:
            return None
        rows = round_up(buckets.rows, batch.num_tokens)
        lengths = self._list_lengths(rows, round_up(buckets.blocks, longest))
        return AttentionPlan(DecodeShape(rows, buckets.for_samples(batch.num_samples), lengths), block_lists, [])

    def _list_lengths(self, rows: int, longest: int) -> tuple[int, ...]:
        """A window's list follows from the row bucket, so it adds no axis."""
        return tuple(min(longest, max(SMALLEST, rows * reach.most_blocks(1))) for reach in self.reaches)

    def _plan_mixed(self, batch: FlatBatch) -> AttentionPlan:
        by_kind = [cutter.cut(batch) for cutter in self.cutters]
        shape = MixedShape(
            tokens=round_up(self.buckets.tokens, batch.num_tokens),
            samples=self.buckets.for_samples(batch.num_samples),
            pieces=tuple(tuple(filled.piece for filled in pieces) for pieces in by_kind),
        )
        return AttentionPlan(
            shape, [records for pieces in by_kind for filled in pieces for records in filled.records], []
        )

    def shapes(self) -> list[list[Shape]]:
        no_pieces = ((),) * len(self.cutters)
        families: list[list[Shape]] = [[MixedShape(tokens, 0, no_pieces) for tokens in self.buckets.tokens]]
        for kind, cutter in enumerate(self.cutters):
            families += [[self._only(kind, piece) for piece in pieces] for pieces in cutter.pieces()]
        return [*families, self._decode_shapes()]

    def _only(self, kind: int, piece: Piece) -> MixedShape:
        pieces = tuple((piece,) if other == kind else () for other in range(len(self.cutters)))
        return MixedShape(self.buckets.tokens[0], 0, pieces)

    def _decode_shapes(self) -> list[Shape]:
        most_per_row = max(reach.most_blocks(1) for reach in self.reaches)
        return [
            DecodeShape(rows, 0, self._list_lengths(rows, blocks))
            for fewest_rows, rows in with_least_sizes(self.buckets.rows)
            for fewest_blocks, blocks in with_least_sizes(self.buckets.blocks)
            if fewest_rows <= blocks and fewest_blocks <= rows * most_per_row
        ]
