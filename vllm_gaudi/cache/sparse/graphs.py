"""Runs sparse attention, as one launch for each of a step's calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.cache.sparse.calls import DECODES, GATHERED_TILE, MASKED_TILE, READERS, TABLES, WHOLE_TILE
from vllm_gaudi.cache.sparse.layer import IndexSpec
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import KVCache
from vllm_gaudi.ops.bounds import bounded
from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.ops.sparse_attention import attend_to_latents, best_positions
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import offset_after
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import MixedShape

_NO_SLOT = -1


class _Layer(NamedTuple):
    """Holds what one layer gives the calls of a step. Those take it as a plain tuple, which a replay can follow."""

    queries: Tensor  # of all tokens, and a spare one for padding
    to_keys: Tensor
    to_values: Tensor
    positions: Tensor  # of the same tokens
    index_queries: Tensor
    index_weights: Tensor
    buffer: Tensor
    tables: Tensor  # the blocks of the step's requests, after block 0
    latents: Tensor
    index_keys: Tensor | None = None  # without them, it takes an earlier layer's choice


class _Scene(NamedTuple):
    """Holds what one call works on. Each tensor but the last begins with its requests."""

    token_indexes: Tensor  # [requests, queries]
    positions: Tensor  # [requests, queries, 1]
    blocks: Tensor  # [requests, blocks]
    seen: Tensor  # [requests, queries, keys]
    next_offset: Tensor


class SparseGraphs(Opaque):
    """What a layer gives, and its results, pass through buffers of fixed size. Their last row takes the padding."""

    def __init__(
        self, spec: AttentionSpec, index: IndexSpec, shares_choices: bool, buckets: Buckets, compiler: Compiler
    ) -> None:
        super().__init__((spec.heads, spec.result_size))
        tokens = buckets.spare_token + 1
        self._rule = spec.rule
        self.chosen = index.chosen
        self._spare_token = buckets.spare_token
        self._block_size = buckets.limits.block_size
        self._width = buckets.limits.decode_query_len
        self._queries = compiler.buffer((tokens, spec.heads, spec.query_size), spec.dtype)
        self._positions = compiler.buffer((tokens,), torch.int32)
        self._index_queries = compiler.buffer((tokens, index.heads, index.head_size), spec.dtype)
        self._index_weights = compiler.buffer((tokens, index.heads), spec.dtype)
        self._results = self._queries.new_zeros(tokens, spec.heads, spec.result_size)
        # For the layers without an indexer. A call that masks keeps positions, and one that gathers keeps slots.
        self._choices = self._positions.new_zeros(tokens, index.chosen) if shares_choices else None
        self._index_range = compiler.index_range
        self._graphs = {
            DECODES: compiler.compile(self._attend_decodes),
            WHOLE_TILE: compiler.compile(self._attend_whole_tile),
            MASKED_TILE: compiler.compile(self._attend_masked_tile),
            GATHERED_TILE: compiler.compile(self._attend_gathered_tile),
        }

    def note_index(self, queries: Tensor, weights: Tensor) -> None:
        token_range = current_step().token_range
        self._index_queries.index_copy_(0, token_range, bounded(queries))
        self._index_weights.index_copy_(0, token_range, bounded(weights))

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        step = current_step()
        queries = self._queries.index_copy_(0, step.token_range, inputs)
        positions = self._positions.index_copy_(0, step.token_range, step.positions.int())
        return super().call(queries, stored, (*extras, positions, self._index_queries, self._index_weights))

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        step = current_step()
        (tables,) = step.host_attention
        layer = (inputs, *extras, step.buffer, tables, *stored)
        offset = step.record_offsets[0]
        for call in step.shape.attention_calls[0] if isinstance(step.shape, MixedShape) else ():
            ranges = (self._index_range(call.queries, "queries"), self._index_range(call.blocks, "blocks"))
            offset = self._graphs[call.type](layer, offset, *ranges)
        return self._results[: step.shape.tokens]

    # What follows is traced.

    def _attend_decodes(self, plain: tuple, offset: Tensor, request_range: Tensor, block_range: Tensor) -> Tensor:
        layer = _Layer(*plain)
        places = torch.arange(self._width, device=offset.device)
        return self._attend_gathered(layer, self._scene(layer, request_range + offset, places, block_range))

    def _attend_gathered_tile(self, plain: tuple, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        layer = _Layer(*plain)
        return self._attend_gathered(layer, self._scene(layer, offset, query_range, block_range))

    def _attend_whole_tile(self, plain: tuple, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        layer = _Layer(*plain)
        scene = self._scene(layer, offset, query_range, block_range)
        return self._attend(layer, scene, self._keys(layer.latents, scene)[0], scene.seen[0])

    def _attend_masked_tile(self, plain: tuple, offset: Tensor, query_range: Tensor, block_range: Tensor) -> Tensor:
        layer = _Layer(*plain)
        scene = self._scene(layer, offset, query_range, block_range)
        positions = self._recall(scene) if layer.index_keys is None else self._keep(scene, self._choose(layer, scene))
        is_chosen = torch.zeros_like(scene.seen[0], dtype=torch.int32).scatter(1, positions.long(), 1) > 0
        return self._attend(layer, scene, self._keys(layer.latents, scene)[0], scene.seen[0] & is_chosen)

    def _attend_gathered(self, layer: _Layer, scene: _Scene) -> Tensor:
        slots = self._recall(scene) if layer.index_keys is None else self._keep(scene, self._choose_slots(layer, scene))
        latents = gather_rows(layer.latents.flatten(1), slots.clamp(min=0).flatten()).unflatten(0, (-1, self.chosen))
        return self._attend(layer, scene, latents, slots != _NO_SLOT)

    def _scene(self, layer: _Layer, records: Tensor, places: Tensor, block_range: Tensor) -> _Scene:
        table_records = records - records[:1] + offset_after(records)
        first_tokens, counts = (column[:, None] for column in READERS.read(layer.buffer, records))
        starts, lengths = (column[:, None] for column in TABLES.read(layer.buffer, table_records))
        token_indexes = torch.where(places < counts, places + first_tokens, self._spare_token).long()
        positions = _at(layer.positions, token_indexes)[..., None]
        blocks = _at(layer.tables, torch.where(block_range < lengths, block_range + starts, 0))
        key_positions = block_range[:, None] * self._block_size + torch.arange(self._block_size, device=places.device)
        seen = key_positions.flatten().int() <= positions
        return _Scene(token_indexes, positions, blocks, seen, offset_after(table_records))

    def _keys(self, cached: Tensor, scene: _Scene) -> Tensor:
        """Gives all that each request has, as [requests, keys, size]."""
        by_block, _ = KVCache.of([cached], self._block_size).gather(scene.blocks.flatten())
        return by_block.view(scene.blocks.shape[0], -1, cached.shape[-1])

    def _choose(self, layer: _Layer, scene: _Scene) -> Tensor:
        assert layer.index_keys is not None
        queries, weights = (_at(each, scene.token_indexes) for each in (layer.index_queries, layer.index_weights))
        return best_positions(queries, weights, self._keys(layer.index_keys, scene), scene.seen, self.chosen).int()

    def _choose_slots(self, layer: _Layer, scene: _Scene) -> Tensor:
        positions = self._choose(layer, scene)
        places = positions // self._block_size
        blocks = scene.blocks.gather(1, places.flatten(1).long()).view_as(places)
        return torch.where(positions <= scene.positions, positions + (blocks - places) * self._block_size, _NO_SLOT)

    def _keep(self, scene: _Scene, choices: Tensor) -> Tensor:
        """Takes [requests, queries, chosen], and gives [tokens, chosen]."""
        by_token = choices.flatten(0, 1)
        if self._choices is not None:
            self._choices.index_copy_(0, scene.token_indexes.flatten(), by_token)
        return by_token

    def _recall(self, scene: _Scene) -> Tensor:
        """The spare token's choice may be another call's, so padding takes the first position or slot."""
        assert self._choices is not None
        token_indexes = scene.token_indexes.flatten()
        return torch.where(token_indexes[:, None] < self._spare_token, self._choices.index_select(0, token_indexes), 0)

    def _attend(self, layer: _Layer, scene: _Scene, latents: Tensor, seen: Tensor) -> Tensor:
        expansion = Expansion(layer.to_keys, layer.to_values)
        token_indexes = scene.token_indexes.flatten()
        queries = expansion.absorb(layer.queries.index_select(0, token_indexes))
        output = expansion.project(attend_to_latents(queries, latents, seen, self._rule))
        self._results.index_copy_(0, token_indexes, output)
        return scene.next_offset


def _at(table: Tensor, indexes: Tensor) -> Tensor:
    """Gives the table's rows at indexes that have two axes."""
    return table.index_select(0, indexes.flatten()).unflatten(0, indexes.shape)
