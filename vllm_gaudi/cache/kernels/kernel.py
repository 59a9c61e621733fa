"""Defines what a kernel is."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.cache.spec import AttentionSpec, LayerWeights
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import KVCache
from vllm_gaudi.ops.partial import Partial, merge
from vllm_gaudi.ops.prefill_attention import SoftmaxMode
from vllm_gaudi.step.layout import TOKENS, Filled, Layout
from vllm_gaudi.step.opaque import Stored
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch

PlainLayer = tuple  # the fields of `LayerTensors`, as a replay can follow them
CallGraph = Callable[..., Tensor]


class FilledCall(NamedTuple):
    call: KernelCall
    records: list[Filled]  # for each of its sections


class LayerTensors(NamedTuple):
    """Holds what one layer gives the calls of a step."""

    queries: Tensor  # of all tokens, and a spare one for padding
    stored: Stored
    plain_weights: tuple[Tensor | None, ...]  # the fields of `LayerWeights`
    buffer: Tensor
    tokens_offset: Tensor | None  # as in `GroupPlace`

    def weights(self) -> LayerWeights:
        return LayerWeights(*self.plain_weights)

    def absorbed_queries(self, token_indexes: Tensor) -> Tensor:
        return self.weights().absorbed(self.queries.index_select(0, token_indexes))


def product_limit(spec: AttentionSpec, device: Device) -> float | None:
    """See `Reading.fp8_limit`."""
    return device.fp8_limit if spec.fp8 and device.kernels.fp8_attention and not spec.rule.large_scores else None


class Workspace:
    """Holds what the kernels of one attention type share.

    Queries and results pass through buffers of fixed size, which keeps the token count out of the calls' shapes. Their
    last row takes the padding.
    """

    def __init__(self, spec: AttentionSpec, layout: Layout, compiler: Compiler) -> None:
        self.rule = spec.rule
        # Sinks need the true sums.
        self.softmax_mode: SoftmaxMode = "None" if spec.sinks else compiler.device.softmax_mode
        self.product_limit = product_limit(spec, compiler.device)
        self.block_size = layout.buckets.limits.block_size
        self.spare_token = layout.buckets.spare_token
        self.tokens_offset = layout.tokens_offset
        self.queries = compiler.buffer((self.spare_token + 1, spec.heads, spec.query_size), spec.dtype)
        self.results = self.queries.new_zeros(self.spare_token + 1, spec.heads, spec.result_size)
        self._can_merge = False

    def make_room_to_merge(self) -> None:
        """What rounding takes from a merged result is kept too, so that it does not add up over many calls."""
        if not self._can_merge:
            self._can_merge = True
            self._remainders = torch.zeros_like(self.results)
            # Each log sum, and then 1 if its result has been merged.
            self._sums = self.results.new_zeros(*self.results.shape[:2], 2, dtype=torch.float32)

    # What follows is traced.

    def cache_of(self, layer: LayerTensors) -> KVCache:
        return KVCache.of(layer.stored, self.block_size)

    def positions_of(self, buffer: Tensor, token_indexes: Tensor) -> Tensor:
        records = torch.where(token_indexes < self.spare_token, token_indexes, 0) + self.tokens_offset
        return TOKENS.read(buffer, records).positions

    def finish(self, token_indexes: Tensor, output: Tensor) -> None:
        self.results.index_copy_(0, token_indexes.long(), output.to(self.results.dtype))

    def keep(self, token_indexes: Tensor, attended: Partial) -> None:
        """Keeps the tokens' first result for later calls to merge theirs into. There may be none."""
        self._sums.index_copy_(0, token_indexes.long(), F.pad(attended.log_sum, (0, 1)))
        self.finish(token_indexes, attended.output)

    def merge(self, token_indexes: Tensor, attended: Partial) -> None:
        token_indexes = token_indexes.long()
        log_sum, is_merged = self._sums.index_select(0, token_indexes).chunk(2, dim=-1)
        remainder = torch.where(is_merged > 0, self._remainders.index_select(0, token_indexes), 0)
        so_far = self.results.index_select(0, token_indexes).float() + remainder
        merged = merge(Partial(so_far, log_sum), Partial(attended.output.float(), attended.log_sum))
        rounded = merged.output.to(self.results.dtype)
        self._remainders.index_copy_(0, token_indexes, (merged.output - rounded).to(rounded.dtype))
        self._sums.index_copy_(0, token_indexes, F.pad(merged.log_sum, (0, 1), value=1))
        self.finish(token_indexes, rounded)


class Kernel:
    """Each attention group plans with a kernel of its own. Only the first of each type is connected, and runs."""

    space: Workspace

    def __init__(self, visible: VisibleBlocks) -> None:
        self.visible = visible
        self.buckets = visible.buckets

    def plan(self, batch: FlatBatch) -> tuple[list[FilledCall], FlatBatch]:
        """Gives the calls for its share of the decodes and chunks, and the batch without that share."""
        raise NotImplementedError

    def families(self) -> list[list[KernelCall]]:
        """Gives every call that can occur. Those of one family differ only in size, and the smallest is first."""
        raise NotImplementedError

    def most_records(self, decodes: int, chunks: int) -> int:
        """Gives the most records that its calls can have in a step with so many requests of either sort."""
        raise NotImplementedError

    def graphs(self) -> Mapping[CallType, CallGraph]:
        """Gives a function to compile for each of its types of call.

        That takes a `PlainLayer`, the offset of its sections, and index ranges for its queries and its blocks. It
        writes to the results, and gives the next offset.
        """
        raise NotImplementedError

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        self.space = space
        self._index_range = compiler.index_range
        self._graphs = {call_type: compiler.compile(graph) for call_type, graph in self.graphs().items()}

    def run(self, call: KernelCall, layer: LayerTensors, offset: Tensor) -> Tensor:
        query_range = self._index_range(call.queries, "queries")
        block_range = self._index_range(call.blocks, "blocks") if call.blocks else None
        return self._graphs[call.type](tuple(layer), offset, query_range, block_range)
