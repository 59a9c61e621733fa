"""The paged key-value cache, and the flat list of blocks through which attention reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded

PADDING_BLOCK = (0, 0, 1 << 30)  # id, owner, start: it starts after every position, so no query sees it


class BlockList(NamedTuple):
    """The block tables of several sequences, joined. Each field is int64 or int32 [blocks]."""

    ids: Tensor  # the block in the cache; sequences may share one
    owners: Tensor  # the sequence that reads it
    starts: Tensor  # the position of its first token in that sequence

    @classmethod
    def join(
        cls, tables: Sequence[Sequence[int]], block_size: int, pad_to: int = 1, device: torch.device | str = "cpu"
    ) -> "BlockList":
        """Join one block table per sequence, and pad the list to at least `pad_to` entries."""
        entries = [
            (block, owner, index * block_size)
            for owner, table in enumerate(tables)
            for index, block in enumerate(table)
        ]
        entries += [PADDING_BLOCK] * (pad_to - len(entries))
        return cls(*(torch.tensor(column).to(device) for column in zip(*entries, strict=True)))


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, each [blocks * block_size, kv_heads, head_size].

    Attention reads unseen entries too, so all must be finite and far from overflow. `zeros` and `write` see to that.
    """

    keys: Tensor
    values: Tensor
    block_size: int

    @classmethod
    def zeros(
        cls, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device | str
    ) -> "KVCache":
        keys, values = (
            torch.zeros(blocks * block_size, kv_heads, head_size, dtype=dtype, device=device) for _ in range(2)
        )
        return cls(keys, values, block_size)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store [tokens, kv_heads, head_size] at `slots`, which are block * block_size + offset."""
        self.keys.index_copy_(0, slots, bounded(keys))
        self.values.index_copy_(0, slots, bounded(values))

    def gather(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values of the listed blocks, each [blocks, block_size, kv_heads, head_size]."""
        block = (self.block_size, *self.keys.shape[1:])
        keys, values = (
            # Through two axes, so that a symbolic number of blocks does not leak into the other sizes.
            part.view(-1, block[0] * block[1] * block[2]).index_select(0, ids).view(-1, *block)
            for part in (self.keys, self.values)
        )
        return keys, values

    def key_positions(self, blocks: BlockList) -> Tensor:
        """[blocks, block_size]"""
        return blocks.starts[:, None] + torch.arange(self.block_size, device=blocks.starts.device)
