"""Defines the low-rank term of one linear layer, for all slots at once.

Every token goes through every slot's A, and keeps only its own slot's part. That is one graph for any mix of adapters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.context import step_input, step_size

SLOTS_INPUT = "adapter_slots"  # [tokens, 1]
FEW_SLOTS = 4
# These three are there only if the space gathers.
SLOT_COUNT = "adapter_slot_count"  # the few, or all
GATHERED_ROWS = "gathered_adapter_rows"  # [few * rank]: those of the slots in use, in any B
GATHERED_OWNERS = "gathered_adapter_owners"  # the slot of each of those, or -1


class Pair(NamedTuple):
    """This rank's share of an adapter's matrices for one projection. The scale is in `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [rank, outputs]


class SlotSpace(NamedTuple):
    slots: int
    rank: int
    dtype: torch.dtype
    gathers: bool = False  # whether a step with few slots in use works on those alone


class LowRank:
    """A layer may hold several projections side by side, such as queries, keys and values."""

    def __init__(self, inputs: int, outputs: Sequence[int], space: SlotSpace, compiler: Compiler) -> None:
        self._space = space
        self._device = compiler.device.type
        self._columns = space.slots * space.rank  # of each projection
        self._sizes = (len(outputs) * inputs, *outputs)  # of an upload's columns
        self._a = torch.zeros(len(outputs) * self._columns, inputs, dtype=space.dtype, device=self._device)
        self._bs = [self._a.new_zeros(self._columns, size) for size in outputs]
        self._owners = owners_of_rows(space.slots, space.rank).repeat(len(outputs)).to(self._device)
        self._store = compiler.compile(self._store_slot)

    def __call__(self, x: Tensor) -> Tensor:
        """Gives the term to add to the layer's result, and is traced."""
        slots = step_input(SLOTS_INPUT)
        x = x.to(self._space.dtype)  # a router may work in float32
        if self._space.gathers and step_size(SLOT_COUNT) < self._space.slots:
            return gathered_term(x, slots, self._a, self._bs, step_input(GATHERED_ROWS), step_input(GATHERED_OWNERS))
        return self.for_slots(x, slots)

    def for_slots(self, x: Tensor, slots: Tensor) -> Tensor:
        return _term(x, slots, self._a, self._bs, self._owners)

    def fill(self, slot_rows: Tensor, pairs: Sequence[Pair | None]) -> None:
        """Fills a slot with one upload and one launch, of the same shape for any rank.

        `slot_rows` are the slot's, in any B.
        """
        packed = torch.zeros(self._space.rank, sum(self._sizes), dtype=self._space.dtype, device="cpu")
        all_a, *bs = packed.split(self._sizes, dim=1)
        for a, b, pair in zip(all_a.chunk(len(bs), dim=1), bs, pairs, strict=False):
            if pair is not None:
                a[: len(pair.a), : pair.a.shape[1]] = pair.a  # a vocabulary is padded
                b[: len(pair.b), : pair.b.shape[1]] = pair.b
        self._store(slot_rows, packed.to(self._device, non_blocking=True))

    def _store_slot(self, slot_rows: Tensor, packed: Tensor) -> None:
        all_a, *bs = packed.split(self._sizes, dim=1)
        rows_of_a = slot_rows[:, None] + torch.arange(len(bs), device=packed.device) * self._columns
        self._a.index_copy_(0, rows_of_a.flatten(), all_a.reshape(-1, self._a.shape[1]))
        for stored, b in zip(self._bs, bs, strict=True):
            stored.index_copy_(0, slot_rows, b)


def owners_of_rows(slots: int, rank: int) -> Tensor:
    return torch.arange(1, slots + 1, device="cpu").repeat_interleave(rank)


def gathered_term(x: Tensor, slots: Tensor, a: Tensor, bs: Sequence[Tensor], rows: Tensor, owners: Tensor) -> Tensor:
    """Uses only these `rows` of each projection's A and B."""
    own_a = a.unflatten(0, (len(bs), -1)).index_select(1, rows).flatten(0, 1)
    return _term(x, slots, own_a, [b.index_select(0, rows) for b in bs], owners.expand(len(bs), -1).flatten())


def _term(x: Tensor, slots: Tensor, a: Tensor, bs: Sequence[Tensor], owners: Tensor) -> Tensor:
    """A select, unlike a product with 0, lets no other adapter's overflow through."""
    low = torch.where(slots == owners, F.linear(x, a), 0)
    if len(bs) == 1:
        return low @ bs[0]
    parts = low.unflatten(-1, (len(bs), -1)).unbind(-2)
    return torch.cat([part @ b for part, b in zip(parts, bs, strict=True)], dim=-1)
