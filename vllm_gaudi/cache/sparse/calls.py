"""Cuts a step's sparse attention into calls."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_gaudi.cache.kernels.kernel import FilledCall
from vllm_gaudi.cache.sparse.layer import IndexSpec
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.step.buckets import SMALLEST, Buckets, Ladder, cdiv, round_up, up_to
from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.shapes import CallType, KernelCall, SizedSections
from vllm_gaudi.step.types import Run, Spans

TILES = (8, 32, 128, 512)  # queries
MASKED_CONTEXT = 4  # times the chosen keys. By their traffic, masking and gathering would cost alike at about seven.
LAUNCH_BLOCKS = 1024  # scoring so many takes a card about as long as a launch takes the host
_FLOAT_BYTES = 4
_COPIES = 2  # of a call's scores and of its gathered latents, that it may hold at once


class Readers(NamedTuple):
    """Holds consecutive tokens of each of a call's requests."""

    first_tokens: Column
    counts: Column


class Tables(NamedTuple):
    """Says where those requests' blocks are, in the step's list of them."""

    starts: Column
    lengths: Column


READERS = Section(Readers)
TABLES = Section(Tables)


def _of_requests(count: int) -> SizedSections:
    return [(READERS, count), (TABLES, count)]


# The `queries` of the first are requests. The `blocks` of all are those of one request.
DECODES = CallType("sparse decodes", lambda requests, _: _of_requests(requests))
WHOLE_TILE = CallType("tile that chooses all keys", lambda *_: _of_requests(1))
MASKED_TILE = CallType("tile that masks its keys", lambda *_: _of_requests(1))
GATHERED_TILE = CallType("tile that gathers its keys", lambda *_: _of_requests(1))


class SparseCalls:
    """No call holds more memory than a launch of dense decodes may, unless it is the smallest for its context."""

    def __init__(self, spec: AttentionSpec, index: IndexSpec, buckets: Buckets) -> None:
        limits = buckets.limits
        self.chosen = min(index.chosen, limits.blocks_per_request * limits.block_size)
        self._buckets = buckets
        self._block_size = limits.block_size
        self._width = limits.decode_query_len
        self._most_bytes = limits.gather_blocks * spec.gathered_block_bytes(limits.block_size, self._width)
        self._bytes_of_pair = _COPIES * _FLOAT_BYTES * max(index.heads, spec.heads)  # of a query and a key
        self._bytes_of_query = _COPIES * self.chosen * spec.head_size * spec.dtype.itemsize
        self._bytes_of_key = index.head_size * spec.dtype.itemsize
        self._tiles = up_to(TILES, limits.longest_chunk)

    def _decode_contexts(self) -> Ladder:
        """Each has at least the keys that are to be chosen."""
        least = max(SMALLEST, cdiv(self.chosen, self._block_size))
        return (least, *(blocks for blocks in self._buckets.context if blocks > least))

    def _sizes(self, ladder: Ladder, queries_each: int, requests_each: int, blocks: int) -> Ladder:
        keys = blocks * self._block_size
        bytes_each = queries_each * (keys * self._bytes_of_pair + self._bytes_of_query)
        bytes_each += requests_each * keys * self._bytes_of_key
        return ladder[:1] + tuple(size for size in ladder[1:] if size * bytes_each <= self._most_bytes)

    def _decode_sizes(self, blocks: int) -> Ladder:
        return self._sizes(self._buckets.rows, self._width, 1, blocks)

    def _tile_sizes(self, blocks: int) -> Ladder:
        return self._sizes(self._tiles, 1, 0, blocks)

    def _tile(self, queries: int, blocks: int) -> KernelCall:
        keys = blocks * self._block_size
        if keys <= self.chosen:
            return KernelCall(WHOLE_TILE, queries, blocks)
        return KernelCall(MASKED_TILE if keys <= MASKED_CONTEXT * self.chosen else GATHERED_TILE, queries, blocks)

    def of_decodes(self, decodes: Spans, tokens_each: int, table_starts: np.ndarray) -> Iterator[FilledCall]:
        """Their tokens are the first of the flat batch. Requests of like lengths share a call."""
        lengths = decodes.lasts // self._block_size + 1
        left = np.argsort(-lengths, kind="stable")
        contexts = self._decode_contexts()
        while len(left):
            blocks = round_up(contexts, lengths[left[0]])
            sizes = self._decode_sizes(blocks)
            own = left[: sizes[-1]]
            is_short = lengths[own] <= blocks // 2
            if not is_short[0] and blocks > contexts[0] and is_short.sum() * (blocks // 2) >= LAUNCH_BLOCKS:
                own = own[~is_short]
            records = [Readers(own * tokens_each, tokens_each), Tables(table_starts[decodes.rows[own]], lengths[own])]
            yield FilledCall(KernelCall(DECODES, round_up(sizes, len(own)), blocks), records)
            left = left[len(own) :]

    def of_chunk(self, chunk: Run, table_start: int) -> Iterator[FilledCall]:
        done = 0
        while done < chunk.length:
            for queries in reversed(up_to(self._tiles, chunk.length - done)):
                tile = chunk.slice(done, queries)
                length = cdiv(tile.end, self._block_size)
                blocks = round_up(self._buckets.context, length)
                if queries in self._tile_sizes(blocks):
                    break
            records = [Readers([tile.first_token], [tile.length]), Tables([table_start], [length])]
            yield FilledCall(self._tile(queries, blocks), records)
            done += tile.length

    def families(self) -> list[list[KernelCall]]:
        """Gives every call that can occur, by type, and smallest first."""
        calls = [
            KernelCall(DECODES, requests, blocks)
            for blocks in self._decode_contexts()
            for requests in self._decode_sizes(blocks)
        ]
        calls += [
            self._tile(queries, blocks) for blocks in self._buckets.context for queries in self._tile_sizes(blocks)
        ]
        types = dict.fromkeys(call.type for call in calls)
        return [[call for call in calls if call.type is call_type] for call_type in types]

    def most_records(self) -> int:
        """Each request may have a call of its own, which a quick warm-up may enlarge."""
        limits = self._buckets.limits
        tiles = limits.max_tokens // self._tiles[0] + limits.max_rows
        return 2 * (limits.max_rows * self._buckets.rows[-1] + tiles)
