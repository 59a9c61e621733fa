"""Attention as a decoder layer sees it. Nothing here depends on which layer calls, so like layers share a graph.

In a decode step, attention is traced into the layer's graph: one launch a layer. In a mixed step it hides behind one
opaque op, so the layer's graph depends on the token count alone, and each group and tile is a small graph of its own.
The CPU, where a launch costs nothing, takes the opaque op in every step.
"""

import itertools
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_gaudi.board import Shape, read
from vllm_gaudi.buckets import Buckets
from vllm_gaudi.graphs import Compiler, mark_bucketed
from vllm_gaudi.model.cpu_decode import CpuDecode
from vllm_gaudi.ops import AttentionRule, BlockList, KVCache, paged_attention, prefill_attention


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    rule: AttentionRule


class StepView:
    """The running step, set by the forward stage and read by every layer."""

    shape: Shape
    board: Tensor
    cursor: Tensor  # [1]: the first record after the tokens
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    tokens: Tensor  # a ruler
    blocks: Tensor | None  # a ruler, if attention is to be traced into the layer's graph

    def traced(self) -> tuple[Tensor | None, ...]:
        """The fields that a layer's graph reads."""
        return self.board, self.cursor, self.positions, self.slots, self.tokens, self.blocks


class OpaqueAttention:
    """Runs a mixed step's groups and tiles for all layers of one spec.

    Queries and results pass through buffers of fixed size, which keeps the token count out of those graphs' shapes.
    The buffers' last row takes the padding.
    """

    _handles = itertools.count()
    live: ClassVar[MutableMapping[int, "OpaqueAttention"]] = weakref.WeakValueDictionary()

    def __init__(self, spec: AttentionSpec, step: StepView, buckets: Buckets, compiler: Compiler) -> None:
        self.rule, self.step, self.compiler = spec.rule, step, compiler
        self.rows, self.block_size = buckets.rows[-1], buckets.limits.block_size
        self.fused = compiler.device.kernels.sdpa
        self.queries, self.results = (
            torch.zeros(
                buckets.tokens[-1] + 1, spec.heads, spec.head_size, dtype=spec.dtype, device=compiler.device.type
            )
            for _ in range(2)
        )
        self._group, self._tile = compiler.compile(self._attend_group), compiler.compile(self._attend_tile)
        self._laid_out: CpuDecode | None = None
        self.handle = next(self._handles)
        self.live[self.handle] = self

    def run(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        step, ruler = self.step, self.compiler.ruler
        if step.shape.blocks:
            return self._decode_on_cpu(KVCache(keys, values, self.block_size))
        inputs, cursor = (queries, keys, values, step.board), step.cursor
        for blocks in step.shape.groups:
            cursor = self._group(*inputs, cursor, ruler(blocks, "blocks"))
        for count, blocks in step.shape.tiles:
            cursor = self._tile(*inputs, cursor, ruler(count, "queries"), ruler(blocks, "blocks"))
        return self.results[: step.shape.tokens]

    def _decode_on_cpu(self, cache: KVCache) -> Tensor:
        step = self.step
        if self._laid_out is None or self._laid_out.positions is not step.positions:
            listed = BlockList(*read(step.board, step.cursor, self.compiler.ruler(step.shape.blocks, "blocks")))
            buffers = self.queries[: step.shape.tokens], self.results[: step.shape.tokens]
            self._laid_out = CpuDecode(*buffers, step.positions, listed, cache, self.rule)
        return self._laid_out(cache)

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


def _opaque_attention(queries: Tensor, keys: Tensor, values: Tensor, tokens: Tensor, handle: int) -> Tensor:
    return OpaqueAttention.live[handle].run(queries, keys, values)


def _opaque_attention_shape(queries: Tensor, keys: Tensor, values: Tensor, tokens: Tensor, handle: int) -> Any:
    return queries.new_empty(tokens.shape[0], *queries.shape[1:])


_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("opaque_attention(Tensor queries, Tensor keys, Tensor values, Tensor tokens, int handle) -> Tensor")
_library.impl("opaque_attention", _opaque_attention, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gaudi::opaque_attention", _opaque_attention_shape, lib=_library)


class LayerAttention:
    """One layer's attention and its cache. A module takes part by holding one as its attribute `paged`."""

    cache: KVCache
    step: StepView
    opaque: OpaqueAttention

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    def allocate(self, blocks: int, block_size: int, device: str) -> None:
        self.cache = KVCache.zeros(blocks, block_size, self.spec.kv_heads, self.spec.head_size, self.spec.dtype, device)
        mark_bucketed((self.cache.keys, self.cache.values))  # the small cache of start-up shares the real one's traces

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [tokens, heads * head_size] or [tokens, heads, head_size]; the result is the former."""
        spec, step, cache = self.spec, self.step, self.cache
        query = query.reshape(-1, spec.heads, spec.head_size)
        cache.write(step.slots, *(x.reshape(-1, spec.kv_heads, spec.head_size) for x in (key, value)))
        if step.blocks is not None:
            listed = BlockList(*read(step.board, step.cursor, step.blocks))
            return paged_attention(query, step.positions, cache, listed, spec.rule).flatten(1)
        staged = self.opaque.queries.index_copy_(0, step.tokens, query)
        output = torch.ops.vllm_gaudi.opaque_attention(
            staged, cache.keys, cache.values, step.tokens, self.opaque.handle
        )
        return output.flatten(1)
