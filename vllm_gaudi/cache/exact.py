"""The cache on the CPU, where shapes are free and small ops are not: attention works at exact sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.opaque import Opaque, Stored
from vllm_gaudi.cache.paged import AttentionPlan, PagedCache
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.spec import AttentionSpec, Extras
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.prefill_attention import masked_attention
from vllm_gaudi.step.buckets import Buckets, round_up
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.shapes import DecodeShape, MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch, Run

MOST_QUERIES = 512  # of one run, so that little of the causal mask's upper half is computed
MOST_PAIRS = 1 << 23  # of one run's queries and keys, which bounds its mask and scores
SHARED_KEYS = 8192  # in a rectangle of several runs, so that the gathered copy stays in the processor's cache
KEPT_MASK = 1 << 20  # entries. A larger mask is made anew for each layer, or a long prompt's would fill the memory.


class Rectangle:
    """Neighbouring runs of one length, each with as many of its last keys: two gathers and one kernel a layer."""

    def __init__(self, runs: list[Run], rule: AttentionRule, block_table: BlockTable) -> None:
        self.rule = rule
        self.count = len(runs)
        self.length = runs[0].length
        self.tokens = slice(runs[0].first_token, runs[-1].first_token + self.length)
        width = max(_keys_seen(run, rule) for run in runs)
        rows = np.array([[run.row] for run in runs])
        positions = np.array([[run.end] for run in runs]) + np.arange(-width, 0)  # below 0 is padding
        self.slots = torch.from_numpy(block_table.slot_mapping(rows, positions.clip(0))).flatten()
        self.positions = torch.from_numpy(positions)[:, None, None]
        self._kept_mask: Tensor | None = None

    def attend(self, queries: Tensor, stored: Stored, results: Tensor, sinks: Tensor | None = None) -> None:
        kv_heads = stored[0].shape[1]
        query = self._by_head(queries[self.tokens], kv_heads)
        gathered = [self._gather(tensor).to(query.dtype) for tensor in stored]
        if sinks is not None:
            sinks = self._by_head(sinks[None, :, None].expand(len(queries[self.tokens]), -1, -1), kv_heads)
        output = masked_attention(query, gathered[0], gathered[-1], self._mask(query.dtype), self.rule, sinks=sinks)
        self._by_head(results[self.tokens], kv_heads).copy_(output)

    def _gather(self, cached: Tensor) -> Tensor:
        return cached.index_select(0, self.slots).unflatten(0, (self.count, -1)).transpose(1, 2)

    def _by_head(self, tokens: Tensor, kv_heads: int) -> Tensor:
        if self.length == 1:  # a group's heads act as the queries of its key head
            return tokens.unflatten(1, (kv_heads, -1))
        return tokens.unflatten(0, (self.count, -1)).transpose(1, 2)

    def _mask(self, dtype: torch.dtype) -> Tensor:
        if self._kept_mask is not None:
            return self._kept_mask
        query_positions = self.positions[..., -self.length :].mT
        seen = self.rule.visible(query_positions, self.positions) & (self.positions >= 0)
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        if mask.numel() <= KEPT_MASK:
            self._kept_mask = mask
        return mask


def rectangles(runs: Sequence[Run], rule: AttentionRule, block_table: BlockTable) -> list[Rectangle]:
    """A run joins the one before it while the rectangle stays small and at least half real."""
    stacks: list[list[Run]] = []
    real_keys = width = 0
    for run in runs:
        own_keys = _keys_seen(run, rule)
        real_keys += own_keys
        width = max(width, own_keys)
        last = stacks[-1] if stacks else None
        if last and run.length == last[0].length and (len(last) + 1) * width <= min(2 * real_keys, SHARED_KEYS):
            last.append(run)
        else:
            stacks.append([run])
            real_keys = width = own_keys
    return [Rectangle(stack, rule, block_table) for stack in stacks]


def _keys_seen(run: Run, rule: AttentionRule) -> int:
    """How many keys before its end the run's queries may see."""
    return min(run.end, run.length - 1 + min(rule.window or run.end, rule.chunk or run.end))


def _bounded_runs(batch: FlatBatch) -> Iterator[Run]:
    """They cover the step's real tokens, in order and without a gap."""
    for index, (row, position) in enumerate(
        zip(batch.single_rows.tolist(), batch.single_positions.tolist(), strict=True)
    ):
        yield Run(row, index, position, 1)
    for chunk in batch.chunks:
        length = max(1, min(MOST_QUERIES, MOST_PAIRS // chunk.end))
        for done in range(0, chunk.length, length):
            yield chunk.part(done, length)


class ExactAttention(Opaque):
    def __init__(self, kind: int, spec: AttentionSpec) -> None:
        super().__init__((spec.heads, spec.head_size))
        self.kind = kind

    def run(self, inputs: Tensor, stored: Stored, extras: Sequence[Any]) -> Tensor:
        own = Extras(*extras)
        results = inputs.new_zeros(inputs.shape)
        for rectangle in current_step().host_attention[self.kind if own.lane is None else int(own.lane)]:
            rectangle.attend(inputs, stored, results, own.sinks)
        return results


class ExactCache(PagedCache):
    """It puts no blocks in the step buffer: the rectangles are laid out once, on the host, for all layers."""

    def __init__(
        self,
        layers: Sequence[LayerAttention],
        buckets: Buckets,
        device: Device,
        groups: Sequence[CacheGroup] = (),
        state: RowState | None = None,
    ) -> None:
        super().__init__(layers, buckets, device, groups, state)
        self._lay_out(None)
        self._connect([ExactAttention(kind, spec) for kind, spec in enumerate(self.specs)])

    def _plan_attention(self, batch: FlatBatch) -> AttentionPlan:
        samples = self.buckets.for_samples(batch.num_samples)
        shape: Shape
        if batch.chunks:
            shape = MixedShape(round_up(self.buckets.tokens, batch.num_tokens), samples)
        else:
            shape = DecodeShape(round_up(self.buckets.rows, batch.num_tokens), samples)
        runs = list(_bounded_runs(batch))
        on_host = [rectangles(runs, self.specs[lane.kind].rule, self.block_tables[lane.group]) for lane in self.lanes]
        return AttentionPlan(shape, [[] for _ in self.lanes], on_host)

    def _attention_shapes(self) -> list[list[Shape]]:
        return [
            [MixedShape(tokens) for tokens in self.buckets.tokens],
            [DecodeShape(rows) for rows in self.buckets.rows],
        ]
