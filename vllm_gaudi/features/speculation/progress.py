"""Defines each row's progress under speculation.

The host launches a step before it knows how many drafts the last one kept.

So the host names a decoding request's tokens only as (~row, which of its inputs, its place among the samples), and
lists the blocks near its position. The embedding's graph turns those records into real ones.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.step.layout import NEAR_BLOCKS, TOKENS, Column, Layout, Tokens


class Record(NamedTuple):
    """The fields are int32 [rows, 1], but for the last two, which have a column for each decoded token."""

    position: Column  # of the last token
    drafted: Column  # how many of the inputs after it are drafts
    verified: Column  # how many drafts the last step verified
    accepted: Column
    inputs: Column  # of the next step: the last token, then the drafts
    picked: Column  # by the last step, after each of its inputs. Those up to `accepted` were emitted.

    @classmethod
    def of(cls, table: Column) -> "Record":
        """Splits a tensor or an array into its fields."""
        middle = (table.shape[1] + 4) // 2
        return cls(table[:, 0:1], table[:, 1:2], table[:, 2:3], table[:, 3:4], table[:, 4:middle], table[:, middle:])


class Progress:
    """All methods are traced. A new request's first sample overwrites its row, and reads none of it."""

    def __init__(self, layout: Layout, device: Device) -> None:
        limits = layout.buckets.limits
        self.layout = layout
        self.decode_query_len = limits.decode_query_len
        self.last_position = limits.max_length - 1
        self._block_size = limits.block_size
        self._table = device.upload(np.zeros((layout.buckets.spare_row + 1, 4 + 2 * self.decode_query_len), np.int32))

    def copy(self, rows: Tensor) -> Tensor:
        return self._table.index_select(0, rows)

    def read(self, rows: Tensor) -> Record:
        return Record.of(self.copy(rows))

    def write(self, rows: Tensor, record: Record) -> None:
        self._table.index_copy_(0, rows.long(), torch.cat([field.int() for field in record], dim=1))

    def resolve(self, buffer: Tensor, records: Tensor) -> Tokens:
        """Reads the flat batch. The real records are written back, for all later graphs of the step."""
        given = buffer.index_select(0, records)
        ids, which, places = given.unbind(1)
        on_device = ids < 0
        own = self.read((~ids).clamp(min=0))
        which = torch.where(on_device, which, 0)[:, None]
        positions = (own.position + which).clamp(max=self.last_position)
        slots = self.slots(buffer, torch.where(on_device, places, 0), positions)
        found = torch.cat((own.inputs.gather(1, which.long()), positions, slots.int()), dim=1)
        resolved = torch.where(on_device[:, None], found, given)
        buffer.index_copy_(0, records, resolved)
        return Tokens(*resolved.unbind(1))

    def slots(self, buffer: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        """Gives slots [tokens, 1] for `positions` of that shape, and the `places` of their samples.

        A position without a block gets a slot in block 0.
        """
        count = self.layout.near_blocks
        records = places[:, None] * count + torch.arange(count, device=places.device) + self.layout.near_blocks_offset
        ids, _, starts = (column.reshape(-1, count) for column in NEAR_BLOCKS.read(buffer, records.flatten()))
        offsets = positions - starts
        within = (offsets >= 0) & (offsets < self._block_size)
        return torch.where(within, ids * self._block_size + offsets, 0).amax(-1, keepdim=True)

    def positions_at(self, buffer: Tensor, token_indexes: Tensor) -> Tensor:
        return TOKENS.read(buffer, token_indexes + self.layout.tokens_offset).positions
