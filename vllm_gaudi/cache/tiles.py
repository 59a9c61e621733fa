"""A mixed step's attention on a card: each decode group and each prefill tile is a small graph of its own."""

import torch
from torch import Tensor

from vllm_gaudi.cache.opaque import OpaqueAttention
from vllm_gaudi.compile.compiler import Compiler, mark_bucketed
from vllm_gaudi.ops import BlockList, KVCache, paged_attention, prefill_attention
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.context import AttentionSpec, StepView
from vllm_gaudi.step.layout import read


class TiledAttention(OpaqueAttention):
    """Queries and results pass through buffers of fixed size, which keeps the token count out of the graphs' shapes.

    The buffers' last row takes the padding.
    """

    def __init__(self, spec: AttentionSpec, step: StepView, buckets: Buckets, compiler: Compiler) -> None:
        super().__init__(spec, step, buckets)
        self.compiler, self.fused = compiler, compiler.device.kernels.sdpa
        size = (buckets.tokens[-1] + 1, spec.heads, spec.head_size)
        self.queries = torch.zeros(size, dtype=spec.dtype, device=compiler.device.type)
        self.results = torch.zeros(size, dtype=spec.dtype, device=compiler.device.type)
        mark_bucketed((self.queries,))  # as the first tile would, after which newer torch traces the layers again
        self._group, self._tile = compiler.compile(self._attend_group), compiler.compile(self._attend_tile)

    def attend(self, queries: Tensor, cache: KVCache) -> Tensor:
        return super().attend(self.queries.index_copy_(0, self.step.tokens, queries), cache)

    def run(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        step, ruler = self.step, self.compiler.ruler
        inputs, cursor = (queries, keys, values, step.board), step.cursor
        for blocks in step.shape.groups:
            cursor = self._group(*inputs, cursor, ruler(blocks, "blocks"))
        for count, blocks in step.shape.tiles:
            cursor = self._tile(*inputs, cursor, ruler(count, "queries"), ruler(blocks, "blocks"))
        return self.results[: step.shape.tokens]

    def _attend_group(
        self, queries: Tensor, keys: Tensor, values: Tensor, board: Tensor, cursor: Tensor, blocks: Tensor
    ) -> Tensor:
        cache = KVCache(keys, values, self.block_size)
        tokens, _, positions = read(board, cursor, torch.arange(self.rows, device=board.device))
        listed = BlockList(*read(board, cursor + self.rows, blocks))
        output = paged_attention(queries.index_select(0, tokens), positions, cache, listed, self.rule)
        self.results.index_copy_(0, tokens, output)
        return cursor + (self.rows + blocks.shape[0])

    def _attend_tile(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        board: Tensor,
        cursor: Tensor,
        count: Tensor,
        blocks: Tensor,
    ) -> Tensor:
        cache = KVCache(keys, values, self.block_size)
        tokens, owners, positions = read(board, cursor, count)
        listed = BlockList(*read(board, cursor + count.shape[0], blocks))
        query = queries.index_select(0, tokens)
        output = prefill_attention(query, positions, owners, cache, listed, self.rule, fused=self.fused)
        self.results.index_copy_(0, tokens, output)
        return cursor + (count.shape[0] + blocks.shape[0])
