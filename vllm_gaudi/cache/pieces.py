"""A mixed step's attention on a card: each piece is a small graph of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_gaudi.cache.opaque import Opaque, Stored
from vllm_gaudi.cache.spec import AttentionSpec, Extras
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.compile.region import mark_bucketed
from vllm_gaudi.ops import KVCache, paged_attention, prefill_attention
from vllm_gaudi.ops.paged_attention import paged_attention_of_runs
from vllm_gaudi.ops.sliced_attention import Partial, attend_causally, attend_to_slice, attend_to_tile, merge, with_sinks
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import BLOCKS, LONG_RUN, QUERIES, TOKENS, Layout, LongRun, offset_after
from vllm_gaudi.step.shapes import MixedShape, PieceKind


class PieceAttention(Opaque):
    """Queries and results pass through buffers of fixed size, which keeps the token count out of the pieces' shapes.

    The buffers' last row takes the padding. Each graph reads its sections at a record offset, and returns the next.
    """

    def __init__(self, kind: int, spec: AttentionSpec, layout: Layout, compiler: Compiler, sliced: bool) -> None:
        super().__init__((spec.heads, spec.head_size))
        self.kind = kind
        device = compiler.device
        self._rule = spec.rule
        self._fused = device.kernels.sdpa
        self._sums_offered = device.attends_in_slices and not spec.rule.large_scores
        self._softmax_mode = "None" if spec.sinks else device.softmax_mode  # beside a sink the sums must be true
        self._block_size = layout.buckets.limits.block_size
        self._spare_token = layout.buckets.spare_token
        self._width = layout.buckets.limits.width
        self._tokens_offset = layout.tokens_offset
        self._index_range = compiler.index_range

        size = (self._spare_token + 1, spec.heads, spec.head_size)
        self._queries = torch.zeros(size, dtype=spec.dtype, device=device.type)
        self._results = torch.zeros_like(self._queries)
        mark_bucketed((self._queries,))  # as the first piece would, after which newer torch traces the layers again
        if sliced:  # in float32, so that rounding does not add up over many slices
            self._partial_outputs = torch.zeros(size, dtype=torch.float32, device=device.type)
            self._partial_log_sums = torch.zeros(*size[:2], 1, dtype=torch.float32, device=device.type)

        attend_queries = compiler.compile(self._attend_queries)
        self._graphs: dict[PieceKind, Callable[..., Tensor]] = {
            PieceKind.GROUP: compiler.compile(self._attend_runs) if self._width > 1 else partial(attend_queries, True),
            PieceKind.TILE: partial(attend_queries, False),
            PieceKind.DIAGONAL: compiler.compile(self._attend_diagonal),
            PieceKind.SLICE: compiler.compile(self._attend_slice),
        }

    def call(self, inputs: Tensor, stored: Stored, extras: Sequence[Tensor | None]) -> Tensor:
        return super().call(self._queries.index_copy_(0, current_step().token_range, inputs), stored, extras)

    def run(self, inputs: Tensor, stored: Stored, extras: Sequence[Any]) -> Tensor:
        step = current_step()
        assert isinstance(step.shape, MixedShape)
        own = Extras(*extras)
        offset = step.record_offsets[self.kind] if own.record_offset is None else own.record_offset
        for piece in step.shape.pieces[self.kind]:
            query_range = self._index_range(piece.queries, "queries")
            keys_from = (
                own.tokens_offset if piece.kind is PieceKind.DIAGONAL else self._index_range(piece.blocks, "blocks")
            )
            offset = self._graphs[piece.kind](inputs, stored, own.sinks, step.buffer, offset, query_range, keys_from)
        return self._results[: step.shape.tokens]

    # What follows is traced.

    def _attend_queries(
        self,
        is_group: bool,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        block_range: Tensor,
    ) -> Tensor:
        """A group or a tile."""
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        token_indexes, owners, positions = QUERIES.read(buffer, query_records)
        query = queries.index_select(0, token_indexes)
        cache = KVCache.of(stored, self._block_size)
        blocks = BLOCKS.read(buffer, block_records)
        if is_group:
            output = paged_attention(query, positions, cache, blocks, self._rule, sinks=sinks)
        elif sinks is not None and self._sums_offered and not (self._rule.soft_cap or self._rule.ahead):
            tile = attend_to_tile(query, positions, owners, cache, blocks, self._rule, self._softmax_mode)
            output = with_sinks(tile, sinks).output.to(query.dtype)
        else:
            options = {"fused": self._fused, "softmax_mode": self._softmax_mode, "sinks": sinks}
            if self._rule.ahead:
                options["horizons"] = positions
                positions = self._positions_of(buffer, token_indexes)
            output = prefill_attention(query, positions, owners, cache, blocks, self._rule, **options)  # type: ignore[arg-type]
        self._results.index_copy_(0, token_indexes.long(), output)
        return offset_after(block_records)

    def _attend_runs(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        block_range: Tensor,
    ) -> Tensor:
        """A group under speculation: each record stands for a single and its drafts, whose positions the device set."""
        query_records = query_range + offset
        block_records = block_range + offset_after(query_records)
        first_tokens = QUERIES.read(buffer, query_records).token_indexes[:, None]
        token_indexes = (first_tokens + torch.arange(self._width, device=buffer.device)).flatten()
        token_indexes = token_indexes.clamp(max=self._spare_token)
        output = paged_attention_of_runs(
            queries.index_select(0, token_indexes),
            self._positions_of(buffer, token_indexes).reshape(-1, self._width),
            KVCache.of(stored, self._block_size),
            BLOCKS.read(buffer, block_records),
            self._rule,
            sinks,
        )
        self._results.index_copy_(0, token_indexes.long(), output)
        return offset_after(block_records)

    def _attend_diagonal(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        tokens_offset: Tensor | None,
    ) -> Tensor:
        """Each long run has one, so the sinks join here."""
        run = LONG_RUN.read(buffer, offset)
        token_indexes = self._token_indexes(run, query_range)
        key_tokens = torch.minimum(token_indexes, run.first_token + run.length - 1)  # padding repeats the last
        records = key_tokens + (self._tokens_offset if tokens_offset is None else tokens_offset)
        slots = TOKENS.read(buffer, records).slot_mapping
        own = [tensor.index_select(0, slots).to(queries.dtype) for tensor in stored]
        query = queries.index_select(0, token_indexes)
        attended = attend_causally(query, own[0], own[-1], self._rule.scale, self._softmax_mode)
        self._keep(token_indexes, attended if sinks is None else with_sinks(attended, sinks))
        return offset_after(offset)

    def _attend_slice(
        self,
        queries: Tensor,
        stored: Stored,
        sinks: Tensor | None,
        buffer: Tensor,
        offset: Tensor,
        query_range: Tensor,
        block_range: Tensor,
    ) -> Tensor:
        run = LONG_RUN.read(buffer, offset)
        token_indexes = self._token_indexes(run, query_range)
        block_records = block_range + offset_after(offset)
        attended = attend_to_slice(
            queries.index_select(0, token_indexes),
            KVCache.of(stored, self._block_size),
            BLOCKS.read(buffer, block_records),
            run.start,
            self._rule.scale,
            self._softmax_mode,
        )
        so_far = Partial(
            self._partial_outputs.index_select(0, token_indexes),
            self._partial_log_sums.index_select(0, token_indexes),
        )
        self._keep(token_indexes, merge(so_far, attended))
        return offset_after(block_records)

    def _positions_of(self, buffer: Tensor, token_indexes: Tensor) -> Tensor:
        records = torch.where(token_indexes < self._spare_token, token_indexes, 0) + self._tokens_offset
        return TOKENS.read(buffer, records).positions

    def _token_indexes(self, run: LongRun, query_range: Tensor) -> Tensor:
        return torch.where(query_range < run.length, query_range + run.first_token, self._spare_token)

    def _keep(self, token_indexes: Tensor, attended: Partial) -> None:
        """Any piece may be its run's last, so each also leaves a finished result."""
        self._partial_outputs.index_copy_(0, token_indexes, attended.output)
        self._partial_log_sums.index_copy_(0, token_indexes, attended.log_sum)
        self._results.index_copy_(0, token_indexes, attended.output.to(self._results.dtype))
