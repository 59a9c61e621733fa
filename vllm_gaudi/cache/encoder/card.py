"""On a card, neighbouring texts share a tile, under a mask that keeps them apart. A long text takes several."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.base import CachePlan
from vllm_gaudi.cache.encoder.layer import EncoderAttention, NoCache, texts_of
from vllm_gaudi.cache.kernels.kernel import FilledCall
from vllm_gaudi.cache.kernels.tiles import FEWEST_QUERIES, TILE_AREA
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.cache.visible_blocks import spread
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.bounds import bounded
from vllm_gaudi.ops.two_way_attention import attend_where, within_window
from vllm_gaudi.step.buckets import Buckets, cdiv, make_ladder, round_up
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import QUERIES, GroupSize, Layout, Queries, offset_after
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import CallType, KernelCall, MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch, Run

SHARED_KEYS = 1024  # up to this many, sharing a tile is taken to be cheaper than a launch
TEXT_TILE = CallType("encoder tile", lambda queries, keys: [(QUERIES, queries), (QUERIES, keys)])


class TextTiles(Opaque):
    """It works as `MixedAttention` does, but the keys and values pass through the buffer of the queries."""

    def __init__(self, attention_type: int, spec: AttentionSpec, buckets: Buckets, compiler: Compiler) -> None:
        super().__init__((spec.heads, spec.head_size))
        self._attention_type = attention_type
        self._rule = spec.rule
        self._heads = (spec.heads, spec.kv_heads, spec.kv_heads)
        self._fused = compiler.device.kernels.sdpa
        self._index_range = compiler.index_range
        rows = buckets.spare_token + 1
        self._inputs = compiler.buffer((rows, sum(self._heads), spec.head_size), spec.dtype)
        self._results = self._inputs.new_zeros(rows, spec.heads, spec.head_size)
        self._attend = compiler.compile(self._attend_tile)

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        together = bounded(torch.cat((inputs, *stored), dim=1))
        return super().call(self._inputs.index_copy_(0, current_step().token_range, together), (), ())

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        step = current_step()
        assert isinstance(step.shape, MixedShape)
        offset = step.record_offsets[self._attention_type]
        for call in step.shape.attention_calls[self._attention_type]:
            query_range = self._index_range(call.queries, "queries")
            key_range = self._index_range(call.blocks, "blocks")
            offset = self._attend(inputs, step.buffer, offset, query_range, key_range)
        return self._results[: step.shape.tokens]

    def _attend_tile(
        self, inputs: Tensor, buffer: Tensor, offset: Tensor, query_range: Tensor, key_range: Tensor
    ) -> Tensor:
        """Attends for one tile, and gives the next offset. It is traced."""
        query_records = query_range + offset
        key_records = key_range + offset_after(query_records)
        queries = QUERIES.read(buffer, query_records)
        keys = QUERIES.read(buffer, key_records)
        seen = queries.owners[:, None] == keys.owners
        if self._rule.window:
            seen = seen & within_window(queries.positions, keys.positions, self._rule.window)
        query, _, _ = inputs.index_select(0, queries.token_indexes)[None].split(self._heads, dim=2)
        _, key, value = inputs.index_select(0, keys.token_indexes)[None].split(self._heads, dim=2)
        output = attend_where(query, key, value, seen[None], self._rule, self._fused)
        self._results.index_copy_(0, queries.token_indexes.long(), output[0])
        return offset_after(key_records)


class CardEncoder(NoCache):
    def __init__(self, layers: Sequence[EncoderAttention], buckets: Buckets, compiler: Compiler) -> None:
        super().__init__(layers, buckets, compiler.device)
        limits = buckets.limits
        self._shared_keys = min(SHARED_KEYS, limits.max_tokens)
        most_keys = max(self._shared_keys, limits.longest_chunk)
        self._keys = make_ladder(FEWEST_QUERIES, most_keys, fine_from=256, steps_per_doubling=2)
        self.layout = Layout(
            buckets, [GroupSize(attention_type, self._most_records()) for attention_type in range(len(self._specs))]
        )
        self._connect(
            [TextTiles(attention_type, spec, buckets, compiler) for attention_type, spec in enumerate(self._specs)]
        )

    def plan(self, batch: FlatBatch) -> CachePlan:
        tiles = [tile for texts in self._sharing(texts_of(batch)) for tile in self._tiles(texts)]
        shape = MixedShape(
            tokens=round_up(self.buckets.tokens, batch.num_tokens),
            samples=self.buckets.for_samples(batch.num_samples),
            attention_calls=(tuple(tile.call for tile in tiles),) * len(self._specs),
        )
        return CachePlan(shape, [section for tile in tiles for section in tile.records] * len(self._specs), [])

    def shapes(self) -> list[list[Shape]]:
        types = len(self._specs)
        steps: list[Shape] = [MixedShape(tokens, 0, ((),) * types) for tokens in self.buckets.tokens]
        return [steps, [MixedShape(self.buckets.tokens[0], 0, ((_call(keys),),) * types) for keys in self._keys]]

    def _sharing(self, texts: list[Run]) -> list[list[Run]]:
        shares: list[list[Run]] = []
        for text in texts:
            if not shares or text.first_token + text.length - shares[-1][0].first_token > self._shared_keys:
                shares.append([])
            shares[-1].append(text)
        return shares

    def _tiles(self, texts: list[Run]) -> Iterator[FilledCall]:
        _, first_tokens, _, lengths = np.array(texts).T
        owners, token_indexes = spread(lengths, first_tokens)
        keys = Queries(token_indexes, owners, token_indexes - first_tokens[owners])
        call = _call(round_up(self._keys, len(owners)))
        for done in range(0, len(owners), call.queries):
            yield FilledCall(call, [Queries(*(column[done : done + call.queries] for column in keys)), keys])

    def _most_records(self) -> int:
        """Padding at most doubles a share's tokens, but for the smallest."""
        calls = map(_call, self._keys)
        per_key = max(cdiv(call.blocks, call.queries) * 2 for call in calls)
        return per_key * (2 * self.buckets.limits.max_tokens + FEWEST_QUERIES * self.buckets.limits.max_rows)


def _call(keys: int) -> KernelCall:
    return KernelCall(TEXT_TILE, min(keys, max(FEWEST_QUERIES, TILE_AREA // keys)), keys)
