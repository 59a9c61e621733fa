"""Defines the paged key-value cache, and the flat list of blocks through which attention reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import BOUND, bounded
from vllm_gaudi.ops.gather import gather_rows

PADDING_BLOCK = (0, 0, 1 << 30)  # id, owner, start: it starts after every position, so no query sees it


class BlockList(NamedTuple):
    """Holds the block tables of several sequences, joined. Each field is int64 or int32 [blocks]."""

    ids: Tensor  # the block in the cache; sequences may share one
    owners: Tensor  # the sequence that reads it
    starts: Tensor  # the position of its first token in that sequence

    @classmethod
    def join(
        cls, tables: Sequence[Sequence[int]], block_size: int, pad_to: int = 1, device: torch.device | str = "cpu"
    ) -> "BlockList":
        """Joins one block table per sequence, and pads the list to at least `pad_to` entries."""
        entries = [
            (block, owner, index * block_size)
            for owner, table in enumerate(tables)
            for index, block in enumerate(table)
        ]
        entries += [PADDING_BLOCK] * (pad_to - len(entries))
        return cls(*(torch.tensor(column).to(device) for column in zip(*entries, strict=True)))


def slots_of_pages(pages: Tensor, page_slots: int) -> Tensor:
    return (pages[:, None] * page_slots + torch.arange(page_slots, device=pages.device)).flatten()


def copy_rows(stored: Tensor, slots: Tensor, rows: Tensor) -> None:
    if stored.is_cpu and stored.dtype.itemsize == 1:  # there, index_copy_ knows no FP8
        stored.view(torch.uint8).index_copy_(0, slots, rows.view(torch.uint8))
    else:
        stored.index_copy_(0, slots, rows)


@dataclass(frozen=True)
class KVCache:
    """Holds one layer's keys and values, each [blocks * block_size, kv_heads, head_size].

    Attention reads unseen entries too, so all must be finite and far from overflow. `zeros` and `write` see to that.
    A latent cache has one tensor for both.
    """

    keys: Tensor
    values: Tensor
    block_size: int
    bound: float = BOUND  # `write` saturates here. FP8 needs a lower one.

    @classmethod
    def of(cls, tensors: Sequence[Tensor], block_size: int, bound: float = BOUND) -> "KVCache":
        return cls(tensors[0], tensors[-1], block_size, bound)

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.keys,) if self.values is self.keys else (self.keys, self.values)

    @classmethod
    def zeros(
        cls, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device | str
    ) -> "KVCache":
        keys, values = (
            torch.zeros(blocks * block_size, kv_heads, head_size, dtype=dtype, device=device) for _ in range(2)
        )
        return cls(keys, values, block_size)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores [tokens, kv_heads, head_size] at `slots`, which are block * block_size + offset."""
        for stored, new in zip(self.tensors(), (keys, values), strict=False):
            copy_rows(stored, slots, bounded(new, self.bound).to(stored.dtype))

    def gather(self, ids: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """Keys and values of the listed blocks, each [blocks, block_size, kv_heads, head_size]."""
        return self._as_blocks([gather_rows(by_block, ids) for by_block in self._by_block()], dtype)

    def first_blocks(self, count: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """Gives what gathering the blocks 0, 1, ... would, without the copy."""
        return self._as_blocks([by_block.narrow(0, 0, count) for by_block in self._by_block()], dtype)

    def _by_block(self) -> list[Tensor]:
        """Has two axes, so that a symbolic number of blocks does not leak into the other sizes."""
        _, kv_heads, head_size = self.keys.shape
        return [stored.view(-1, self.block_size * kv_heads * head_size) for stored in self.tensors()]

    def _as_blocks(self, by_block: list[Tensor], dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        blocks = [part.view(-1, self.block_size, *self.keys.shape[1:]).to(dtype or part.dtype) for part in by_block]
        return blocks[0], blocks[-1]

    def key_positions(self, blocks: BlockList) -> Tensor:
        """Gives each listed key's position, as [blocks, block_size]."""
        return blocks.starts[:, None] + torch.arange(self.block_size, device=blocks.starts.device)
