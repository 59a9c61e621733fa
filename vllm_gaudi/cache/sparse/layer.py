"""Defines sparse attention as a decoder layer sees it."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from vllm_gaudi.cache.fp8_scales import Fp8Scales
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.spec import AttentionSpec, GroupPlace
from vllm_gaudi.compile.compiler import share
from vllm_gaudi.ops import KVCache
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.step.context import current_step

if TYPE_CHECKING:
    from vllm_gaudi.cache.sparse.graphs import SparseGraphs


class IndexSpec(NamedTuple):
    heads: int
    head_size: int
    chosen: int  # keys, for each query


class SparseAttention(LayerAttention):
    opaque: "SparseGraphs"
    index_cache: KVCache | None = None  # in the model's dtype, whatever the latents are in

    def __init__(
        self, spec: AttentionSpec, scales: Fp8Scales | None, expansion: Expansion, index_spec: IndexSpec | None
    ) -> None:
        """With an `index_spec`, `note_index` must come before each call."""
        super().__init__(spec, scales, expansion=expansion)
        self.index_spec = index_spec

    def block_bytes(self, block_size: int) -> int:
        index_size = self.index_spec.head_size if self.index_spec else 0
        return super().block_bytes(block_size) + block_size * index_size * self.spec.dtype.itemsize

    def use(self, tensors: list[Tensor], block_size: int) -> None:
        super().use(tensors, block_size)
        if self.index_spec:
            keys = tensors[0].new_zeros(len(tensors[0]), 1, self.index_spec.head_size, dtype=self.spec.dtype)
            share(keys)
            self.index_cache = KVCache.of([keys], block_size)

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.cache.keys,) if self.index_cache is None else (self.cache.keys, self.index_cache.keys)

    def note_index(self, query: Tensor, key: Tensor, weights: Tensor) -> None:
        """Takes the indexer's [tokens, heads, size], [tokens, 1, size] and [tokens, heads]."""
        assert self.index_cache is not None
        self.index_cache.write(current_step().slot_mapping, key, key)
        self.opaque.note_index(query, weights)

    def _attend(self, query: Tensor, place: GroupPlace) -> Tensor:
        return self.opaque.call(query, self.tensors(), (self.weights.to_keys, self.weights.to_values))
