"""Defines the cache of a model with sparse attention, as the runner sees it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from vllm_gaudi.cache.base import Cache, CachePlan
from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.kernels.kernel import FilledCall
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.pool import CacheGroup, allocate_pool
from vllm_gaudi.cache.sparse.calls import SparseCalls
from vllm_gaudi.cache.sparse.graphs import SparseGraphs
from vllm_gaudi.cache.sparse.layer import SparseAttention
from vllm_gaudi.cache.visible_blocks import spread
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.step.buckets import Buckets, round_up
from vllm_gaudi.step.layout import GroupSize, Layout
from vllm_gaudi.step.shapes import KernelCall, MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch


class SparseCache(Cache):
    def __init__(self, layers: Sequence[LayerAttention], buckets: Buckets, compiler: Compiler) -> None:
        """The layers are in the order in which they run."""
        self.layers = [layer for layer in layers if isinstance(layer, SparseAttention)]
        index_specs = {layer.index_spec for layer in self.layers if layer.index_spec}
        are_all_sparse = len(self.layers) == len(layers)
        are_alike = are_all_sparse and len({layer.spec for layer in layers}) == 1 and len(index_specs) <= 1
        refuse_any({"sparse attention beside attention of another form, as in a drafter": not are_alike})
        if self.layers[0].index_spec is None:
            raise StartupError(
                "A stage of the pipeline begins with a layer that takes its keys from an earlier layer's indexer. "
                "Set VLLM_PP_LAYER_PARTITION so that each stage begins with a layer that has its own."
            )
        limits = buckets.limits
        spec = layers[0].spec
        self.buckets = buckets
        self.device = compiler.device
        self.groups = [CacheGroup(layers)]
        self.block_tables = [BlockTable(limits)]
        self._most_listed = 1 + limits.max_rows * limits.blocks_per_request
        self._calls = SparseCalls(spec, self.layers[0].index_spec, buckets)
        self.layout = Layout(buckets, [GroupSize(0, self._calls.most_records() * (1 + limits.drafts_by_model))])
        index = self.layers[0].index_spec._replace(chosen=self._calls.chosen)
        shares_choices = any(layer.index_spec is None for layer in self.layers)
        graphs = SparseGraphs(spec, index, shares_choices, buckets, compiler)
        for layer in self.layers:
            layer.opaque = graphs

    def allocate(self, pages: int) -> None:
        self.pages = pages
        self.pool = allocate_pool(self.groups, pages, self.buckets.limits.block_size, self.device.type)

    def slot_mapping(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        return self.block_tables[0].slot_mapping(rows, positions)

    def plan(self, batch: FlatBatch) -> CachePlan:
        buckets = self.buckets
        tables, starts = self._upload_tables(np.array([*batch.decodes.rows, *(run.row for run in batch.chunks)]))
        own = list(self._calls.of_decodes(batch.decodes, batch.decode_query_len, starts))
        own += [call for chunk in batch.chunks for call in self._calls.of_chunk(chunk, starts[chunk.row])]
        shape = MixedShape(round_up(buckets.tokens, batch.num_tokens), buckets.for_samples(batch.num_samples))
        shape = replace(shape, attention_calls=(_calls_of(own),))
        of_passes = []
        if batch.drafting is not None:
            of_passes = list(self._calls.of_decodes(batch.drafting, 1, starts))
            rows = round_up(buckets.rows, len(batch.drafting.rows))
            shape = replace(shape, drafting=(rows,), drafting_calls=_calls_of(of_passes))
        records = [section for filled in (*own, *of_passes) for section in filled.records]
        return CachePlan(shape, records, [tables], [tables])

    def _upload_tables(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Gives block 0 and then the blocks of these rows, and where those of each row begin."""
        table = self.block_tables[0]
        lengths = table.last_positions(rows) // table.block_size + 1
        owners, places = spread(lengths, 0)
        listed = np.concatenate((np.zeros(1, np.int32), table.ids[rows[owners], places]))
        starts = np.zeros(len(table.ids), np.int64)
        starts[rows] = 1 + lengths.cumsum() - lengths
        return self.device.upload_padded(listed, self._most_listed), starts

    def shapes(self) -> list[list[Shape]]:
        buckets = self.buckets
        smallest = MixedShape(buckets.tokens[0], attention_calls=((),))
        families: list[list[Shape]] = [[replace(smallest, tokens=tokens) for tokens in buckets.tokens]]
        for calls in self._calls.families():
            families.append([replace(smallest, attention_calls=((call,),)) for call in calls])
        if buckets.limits.drafts_by_model:
            families.append([replace(smallest, samples=buckets.rows[-1], drafting=(rows,)) for rows in buckets.rows])
        return families


def _calls_of(filled: Iterable[FilledCall]) -> tuple[KernelCall, ...]:
    return tuple(each.call for each in filled)
