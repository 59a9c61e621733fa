"""Defines what a kernel is."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.cache.spec import AttentionSpec, Extras
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops.prefill_attention import SoftmaxMode
from vllm_gaudi.step.layout import TOKENS, Filled, Layout
from vllm_gaudi.step.opaque import Stored
from vllm_gaudi.step.shapes import CallType, KernelCall
from vllm_gaudi.step.types import FlatBatch


class FilledCall(NamedTuple):
    call: KernelCall
    records: list[Filled]  # for each of its sections


class LayerTensors(NamedTuple):
    """Holds what one layer gives the calls of a step."""

    queries: Tensor  # of all tokens, and a spare one for padding
    stored: Stored
    extras: Extras
    buffer: Tensor


class Workspace:
    """Holds what the kernels of one attention type share.

    Queries and results pass through buffers of fixed size, which keeps the token count out of the calls' shapes. Their
    last row takes the padding.
    """

    def __init__(self, spec: AttentionSpec, layout: Layout, compiler: Compiler) -> None:
        self.rule = spec.rule
        # Sinks need the true sums.
        self.softmax_mode: SoftmaxMode = "None" if spec.sinks else compiler.device.softmax_mode
        self.block_size = layout.buckets.limits.block_size
        self.spare_token = layout.buckets.spare_token
        self.tokens_offset = layout.tokens_offset
        size = (self.spare_token + 1, spec.heads, spec.head_size)
        self.queries = compiler.buffer(size, spec.dtype)
        self.results = torch.zeros_like(self.queries)

    def positions_of(self, buffer: Tensor, token_indexes: Tensor) -> Tensor:
        """This is traced."""
        records = torch.where(token_indexes < self.spare_token, token_indexes, 0) + self.tokens_offset
        return TOKENS.read(buffer, records).positions


class Kernel:
    """Each attention group plans with a kernel of its own. Only the first of each type is connected, and runs."""

    call_types: tuple[CallType, ...]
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

    def connect(self, space: Workspace, compiler: Compiler) -> None:
        """A subclass compiles its graphs here."""
        self.space = space
        self._index_range = compiler.index_range

    def run(self, call: KernelCall, layer: LayerTensors, offset: Tensor) -> Tensor:
        """Launches a graph that reads its sections at `offset` and writes to the results. It gives the next offset."""
        raise NotImplementedError


class OneGraphKernel(Kernel):
    """All its calls go to one graph, which `connect` compiles. That is told the numbers of queries and of blocks."""

    _attend: Callable[..., Tensor]

    def run(self, call: KernelCall, layer: LayerTensors, offset: Tensor) -> Tensor:
        query_range = self._index_range(call.queries, "queries")
        block_range = self._index_range(call.blocks, "blocks")
        return self._attend(
            layer.queries, layer.stored, layer.extras.sinks, layer.buffer, offset, query_range, block_range
        )
