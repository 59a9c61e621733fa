"""Cuts a step's attention on the CPU into rectangles of queries and keys, at exact sizes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.prefill_attention import masked_attention
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.opaque import Stored
from vllm_gaudi.step.types import Run, Spans

MOST_QUERIES = 512  # of one run, so that little of the causal mask's upper half is computed
MOST_PAIRS = 1 << 23  # of one run's queries and keys, which bounds its mask and scores
SHARED_KEYS = 8192  # in a rectangle of several runs, so that the gathered copy stays in the processor's cache
KEPT_MASK = 1 << 20  # entries. A larger mask is made anew for each layer, or a long prompt's would fill the memory.


class Rectangle:
    """It is neighbouring runs of one length, each with as many of its last keys: two gathers and one kernel a layer."""

    def __init__(self, runs: list[Run], rule: AttentionRule, block_table: BlockTable, length: int) -> None:
        self.rule = rule
        self.count = len(runs)
        self.length = length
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
        seen = self._visible() & (self.positions >= 0)
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        if mask.numel() <= KEPT_MASK:
            self._kept_mask = mask
        return mask

    def _visible(self) -> Tensor:
        return self.rule.visible(self.positions[..., -self.length :].mT, self.positions)


class LooseRectangle(Rectangle):
    """Under speculation each run only bounds its queries' positions, which the running step has."""

    _masked_at: Tensor | None = None

    def _mask(self, dtype: torch.dtype) -> Tensor:
        positions = current_step().positions
        if self._masked_at is not positions:
            self._masked_at = positions
            self._kept_mask = None
        return super()._mask(dtype)

    def _visible(self) -> Tensor:
        """A draft that was not scheduled may lie past the keys."""
        own = current_step().positions[self.tokens].view(self.count, 1, self.length, 1)
        return self.rule.visible(torch.minimum(own, self.positions[..., -1:]), self.positions)


class ImageRectangle(Rectangle):
    """It is one run, whose keys go on to the end of the image that its last query is in."""

    def __init__(self, run: Run, rule: AttentionRule, block_table: BlockTable, last_visible: np.ndarray) -> None:
        own = last_visible[run.first_token : run.first_token + run.length]
        super().__init__([run._replace(length=int(own[-1]) + 1 - run.start)], rule, block_table, run.length)
        self._query_positions = torch.arange(run.start, run.end)[:, None]
        self._last_visible = torch.from_numpy(own)[:, None]

    def _visible(self) -> Tensor:
        return self.rule.visible(self._query_positions, self.positions, self._last_visible)


def rectangles(runs: Sequence[Run], rule: AttentionRule, block_table: BlockTable) -> list[Rectangle]:
    return [Rectangle(stack, rule, block_table, stack[0].length) for stack in _stacked(runs, rule)]


def loose_rectangles(spans: Spans, queries: int, rule: AttentionRule, block_table: BlockTable) -> list[Rectangle]:
    stacks = _stacked(spans.runs(queries), rule, any_lengths=True)
    return [LooseRectangle(stack, rule, block_table, queries) for stack in stacks]


def _stacked(runs: Sequence[Run], rule: AttentionRule, any_lengths: bool = False) -> list[list[Run]]:
    """A run joins the one before it while the rectangle stays small and at least half real."""
    stacks: list[list[Run]] = []
    real_keys = width = 0
    for run in runs:
        own_keys = _keys_seen(run, rule)
        real_keys += own_keys
        width = max(width, own_keys)
        last = stacks[-1] if stacks and (any_lengths or _continues(stacks[-1][-1], run)) else None
        if last and (len(last) + 1) * width <= min(2 * real_keys, SHARED_KEYS):
            last.append(run)
        else:
            stacks.append([run])
            real_keys = width = own_keys
    return stacks


def _continues(before: Run, run: Run) -> bool:
    return run.length == before.length and run.first_token == before.first_token + before.length


def _keys_seen(run: Run, rule: AttentionRule) -> int:
    """Says how many keys before its end the run's queries may see."""
    return min(run.end, run.length - 1 + min(rule.window or run.end, rule.chunk or run.end))


def bounded_runs(chunks: Sequence[Run]) -> Iterator[Run]:
    for chunk in chunks:
        length = max(1, min(MOST_QUERIES, MOST_PAIRS // chunk.end))
        for done in range(0, chunk.length, length):
            yield chunk.slice(done, length)
