"""Attention on the CPU, where shapes are free and small ops are not. It leaves out the board's padding."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.cache.opaque import OpaqueAttention
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.prefill_attention import masked_attention

SHARED_KEYS = 8192  # in a rectangle of several sequences, so that the gathered copy stays in the processor's cache
KEPT_MASK = 1 << 20  # entries. A larger mask is made anew for each layer, or a long prompt's would fill the memory.


class Span(NamedTuple):
    """Consecutive queries of one sequence."""

    first: int  # the first query's index in the flat batch
    length: int
    end: int  # the position after the last query
    blocks: np.ndarray

    def reach(self, rule: AttentionRule) -> int:
        """How many keys before `end` its queries may see."""
        return min(self.end, self.length - 1 + min(rule.window or self.end, rule.chunk or self.end))


class Rectangle:
    """Neighbouring spans of one length, each with as many of its last keys: two gathers and one kernel a layer."""

    def __init__(self, spans: list[Span], rule: AttentionRule, block_size: int) -> None:
        self.rule, self.rows, self.length = rule, len(spans), spans[0].length
        self.tokens = slice(spans[0].first, spans[0].first + self.rows * self.length)
        width = max(span.reach(rule) for span in spans)
        positions = np.array([span.end for span in spans])[:, None] + np.arange(-width, 0)  # below 0 is padding
        places, offsets = np.divmod(positions.clip(0), block_size)
        blocks = np.stack([span.blocks[row] for span, row in zip(spans, places, strict=True)])
        self.slots = torch.from_numpy(blocks * block_size + offsets).flatten()
        self.positions = torch.from_numpy(positions)[:, None, None]
        self._kept: Tensor | None = None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, results: Tensor) -> None:
        _, kv_heads, head_size = keys.shape
        gathered = (self.rows, -1, kv_heads, head_size)
        keys, values = (part.index_select(0, self.slots).view(gathered).transpose(1, 2) for part in (keys, values))
        query, result = (self._by_head(part[self.tokens], kv_heads) for part in (queries, results))
        result.copy_(masked_attention(query, keys, values, self._mask(queries.dtype), self.rule))

    def _by_head(self, tokens: Tensor, kv_heads: int) -> Tensor:
        if self.length == 1:  # a group's heads act as the queries of its key head
            return tokens.unflatten(1, (kv_heads, -1))
        return tokens.unflatten(0, (self.rows, -1)).transpose(1, 2)

    def _mask(self, dtype: torch.dtype) -> Tensor:
        if self._kept is not None:
            return self._kept
        seen = self.rule.visible(self.positions[..., -self.length :].mT, self.positions) & (self.positions >= 0)
        mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        if mask.numel() <= KEPT_MASK:
            self._kept = mask
        return mask


def rectangles(spans: list[Span], rule: AttentionRule, block_size: int) -> list[Rectangle]:
    """A span joins the one before it while the rectangle stays small and at least half real."""
    stacks: list[list[Span]] = []
    real = width = 0
    for span in spans:
        reach = span.reach(rule)
        real, width = real + reach, max(width, reach)
        last = stacks[-1] if stacks else None
        if last and span.length == last[0].length and (len(last) + 1) * width <= min(2 * real, SHARED_KEYS):
            last.append(span)
        else:
            stacks.append([span])
            real = width = reach
    return [Rectangle(stack, rule, block_size) for stack in stacks]


class ExactAttention(OpaqueAttention):
    """Lays each step out once, for all layers."""

    _board: Tensor | None = None
    _rectangles: list[Rectangle]

    def run(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self._board is not self.step.board:
            self._rectangles = rectangles(list(self._spans()), self.rule, self.block_size)
            self._board = self.step.board
        results = queries.new_zeros(queries.shape)
        for rectangle in self._rectangles:
            rectangle.attend(queries, keys, values, results)
        return results

    def _spans(self) -> Iterator[Span]:
        """They cover the step's real tokens, in order and without a gap."""
        shape, records = self.step.shape, self.step.board.numpy()[int(self.step.cursor) :]
        if shape.blocks:
            rows = np.arange(shape.tokens)
            yield from _spans_of(np.stack((rows, rows, self.step.positions.numpy()), axis=1), records[: shape.blocks])
        for count, listed in (*((self.rows, blocks) for blocks in shape.groups), *shape.tiles):
            queries, blocks, records = np.split(records, (count, count + listed))
            yield from _spans_of(queries, blocks)


def _spans_of(queries: np.ndarray, blocks: np.ndarray) -> Iterator[Span]:
    """From the board's records of one group or tile. Each sequence's blocks are listed from its position 0."""
    tables = np.split(blocks[:, 0], (blocks[:, 2] == 0).nonzero()[0])[1:]
    first = 0
    for table, length in zip(tables, np.bincount(queries[queries[:, 1] >= 0, 1]).tolist(), strict=False):
        yield Span(int(queries[first, 0]), length, int(queries[first, 2]) + length, table)
        first += length
