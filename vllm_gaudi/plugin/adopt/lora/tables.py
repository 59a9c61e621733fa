"""Lets a model's embeddings and output head take adapters."""

import copy
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_gaudi.features.lora.adapter import TableTarget
from vllm_gaudi.features.lora.linear import LowRank
from vllm_gaudi.features.lora.tables import EmbeddingLowRank, TableSlots, WholeTables
from vllm_gaudi.plugin.adopt.lora.names import HEAD
from vllm_gaudi.plugin.adopt.lora.room import Room
from vllm_gaudi.weights.share import Span


class AdaptedTable(QuantizeMethodBase):
    """Stands for a table's `quant_method`. One table may serve as both the embeddings and the head."""

    embedding_term: EmbeddingLowRank | None = None
    embedding_tables: WholeTables | None = None
    head_term: LowRank | None = None
    head_tables: WholeTables | None = None

    def __init__(self, method: QuantizeMethodBase, slots: TableSlots) -> None:
        self.method = method
        self.slots = slots

    def create_weights(self, *args: object, **kwargs: object) -> None:
        raise AssertionError("the layer has its weights already")

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        if self.embedding_term is None:
            return self.method.embedding(layer, ids)
        flat = ids.flatten()
        slots = self.slots.of_tokens[: flat.shape[0]]
        embeddings = self.method.embedding(layer, flat)
        if self.embedding_tables is not None:
            embeddings = self.embedding_tables.embed(flat, slots, embeddings)
        return (embeddings + self.embedding_term.of_ids(flat, slots)).unflatten(0, ids.shape)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.method.apply(layer, x, bias)
        if self.head_term is None:
            return logits
        slots = self.slots.of_picks[: x.shape[0]]
        if self.head_tables is not None:
            logits = self.head_tables.score(x, slots, logits, bias)
        return logits + self.head_term.for_slots(x, slots)


class Tables:
    """With `whole`, each slot also gets room for tables of its own."""

    def __init__(self, model: nn.Module, drafter: nn.Module | None, room: Room, whole: bool) -> None:
        self.slots = TableSlots(room.most_tokens, room.compiler)
        self.whole_tables: list[WholeTables] = []
        self._room = room
        self._has_whole = whole
        self._drafter = drafter
        self._named = [
            (name, layer) for name, layer in model.named_modules() if isinstance(layer, VocabParallelEmbedding)
        ]

    def adapt_embeddings(self) -> None:
        """They are the first table. Any later one has inputs for each layer."""
        room = self._room
        name, layer = next(((name, layer) for name, layer in self._named if not _is_head(layer)), ("", None))
        if layer is None or not room.is_wanted(name):
            return
        method = self._method_of(layer)
        method.embedding_term = EmbeddingLowRank(_padded_rows(layer), [layer.embedding_dim], room.space, room.compiler)
        method.embedding_tables = self._whole(name, layer)
        room.add(method.embedding_term, _rows(layer), {name: {0: [_columns(layer)]}})

    def adapt_head(self) -> None:
        """A model without a head of its own scores with its embeddings."""
        room = self._room
        layers = [layer for _, layer in self._named]
        if not (layers and room.is_wanted(HEAD)):
            return
        layer = next(filter(_is_head, layers), layers[0])
        method = self._method_of(layer)
        method.head_term = LowRank(layer.embedding_dim, [_padded_rows(layer)], room.space, room.compiler)
        method.head_tables = self._whole(HEAD, layer)
        room.add(method.head_term, _columns(layer), {HEAD: {0: [_rows(layer)]}})

    def _method_of(self, layer: Any) -> AdaptedTable:
        if not isinstance(layer.quant_method, AdaptedTable):
            self._leave_plain_for_drafter(layer)
            layer.quant_method = AdaptedTable(layer.quant_method, self.slots)
        return layer.quant_method

    def _leave_plain_for_drafter(self, layer: nn.Module) -> None:
        """A head may have borrowed the table, and drafts are made without adapters."""
        if self._drafter is None:
            return
        for name, borrowed in list(self._drafter.named_modules(remove_duplicate=False)):
            if borrowed is layer:
                self._drafter.set_submodule(name, copy.copy(layer))

    def _whole(self, name: str, layer: VocabParallelEmbedding) -> WholeTables | None:
        weight = getattr(layer, "weight", None)
        if weight is None or weight.dtype != self._room.space.dtype:  # it is quantized
            return None
        place = len(self.whole_tables) if self._has_whole else None
        self._room.targets.tables[name] = TableTarget(weight.data, _rows(layer), place)
        if place is None:
            return None
        self.whole_tables.append(WholeTables(weight.data, self._room.space.slots))
        return self.whole_tables[-1]


def _is_head(layer: VocabParallelEmbedding) -> bool:
    return isinstance(layer, ParallelLMHead)


def _rows(layer: VocabParallelEmbedding) -> Span:
    shard = layer.shard_indices
    return Span(shard.org_vocab_start_index, shard.num_org_elements, layer.org_vocab_size)


def _padded_rows(layer: VocabParallelEmbedding) -> int:
    return layer.num_embeddings_per_partition


def _columns(layer: VocabParallelEmbedding) -> Span:
    return Span(0, layer.embedding_dim, layer.embedding_dim)
