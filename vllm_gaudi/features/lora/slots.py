"""Says which adapter is in which slot of the device. An adapter is copied in when a step needs it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.lora.adapter import Adapter
from vllm_gaudi.features.lora.experts import EXPERT_SLOTS_INPUT, AdaptedExperts
from vllm_gaudi.features.lora.linear import (
    FEW_SLOTS,
    GATHERED_OWNERS,
    GATHERED_ROWS,
    SLOT_COUNT,
    SLOTS_INPUT,
    LowRank,
    SlotSpace,
)
from vllm_gaudi.features.lora.tables import TableSlots, WholeTables
from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.part import Part, StepReader, StepWriter
from vllm_gaudi.step.types import Request


class TokenSlots(NamedTuple):
    slots: Column  # of each token's adapter; 0 for the base model
    in_use: Column  # if the step gathers: all its slots, each once, and then zeros
    for_experts: Column  # as `slots`, but 0 for an adapter that leaves the experts alone


TOKEN_SLOTS = Section(TokenSlots)


@dataclass
class Holders:
    """Lists all that have room for each slot's weights, by the keys that an `Adapter` has for them."""

    linear: Sequence[LowRank]
    experts: Mapping[str, AdaptedExperts] = field(default_factory=dict)
    tables: Sequence[WholeTables] = ()
    table_slots: TableSlots | None = None  # if the embeddings or the head take adapters


class AdapterSlots(Part):
    """Slots count from 1. A step in flight is not disturbed by a swap, since the device works in order."""

    sections = (TOKEN_SLOTS,)

    def __init__(self, holders: Holders, space: SlotSpace, max_rows: int, device: Device) -> None:
        self._holders = holders
        self._table_slots = holders.table_slots
        self._space = space
        self._count = space.slots
        self.step_inputs = (SLOTS_INPUT, GATHERED_ROWS, GATHERED_OWNERS) if space.gathers else (SLOTS_INPUT,)
        if holders.experts:
            self.step_inputs = (*self.step_inputs, EXPERT_SLOTS_INPUT)
        self.step_sizes = {SLOT_COUNT: (FEW_SLOTS, space.slots)} if space.gathers else {}
        self._slot_rows = [device.upload(np.arange(space.rank) + slot * space.rank) for slot in range(space.slots)]
        self._adapters: dict[int, Adapter] = {}  # by row
        self._slots = OrderedDict[int, int]()  # by fingerprint, the least recently used first
        self._by_row = np.zeros(max_rows, np.int32)
        self._for_experts = np.zeros(1 + space.slots, np.int32)  # by slot, as in `TokenSlots`
        self._step_changes_experts = np.zeros(1, bool)
        for experts in holders.experts.values():
            experts.is_needed = self._step_changes_experts.item

    def admit(self, row: int, request: Request) -> None:
        if adapter := request.attached(Adapter):
            self._adapters[row] = adapter

    def release(self, row: int) -> None:
        self._adapters.pop(row, None)
        self._by_row[row] = 0

    def write(self, step: StepWriter) -> None:
        slots = self.for_tokens(step.batch.rows())
        in_use = np.zeros_like(slots)
        if self._space.gathers:
            distinct = np.unique(slots[slots > 0])
            in_use[: len(distinct)] = distinct
            step.sizes[SLOT_COUNT] = FEW_SLOTS if len(distinct) <= FEW_SLOTS else self._count
        for_experts = self._for_experts[slots]
        self._step_changes_experts[0] = for_experts.any()
        step.records[TOKEN_SLOTS] = TokenSlots(slots, in_use, for_experts)

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        slots, in_use, for_experts = step.read(TOKEN_SLOTS)
        inputs = {SLOTS_INPUT: slots[:, None].long(), EXPERT_SLOTS_INPUT: for_experts[:, None].long()}
        if self._table_slots is not None:
            self._table_slots.of_tokens.index_copy_(0, step.token_range, slots[:, None])
        if self._space.gathers:
            rank = self._space.rank
            few = torch.cat((in_use, in_use.new_zeros(FEW_SLOTS)))[:FEW_SLOTS, None].long()  # a step may be shorter
            inputs[GATHERED_ROWS] = ((few - 1).clamp(min=0) * rank + torch.arange(rank, device=few.device)).flatten()
            inputs[GATHERED_OWNERS] = torch.where(few > 0, few, -1).expand(-1, rank).flatten()
        return inputs

    @torch.inference_mode()
    def warm_up(self) -> None:
        self._fill(1, Adapter(0, {}, dict.fromkeys(self._holders.experts, ())))

    def for_tokens(self, rows: np.ndarray) -> np.ndarray:
        """Gives the slot of each token's row, once this step's adapters are in place."""
        running = {row: self._adapters[row] for row in sorted(self._adapters.keys() & set(rows.tolist()))}
        needed = {adapter.fingerprint: adapter for adapter in running.values()}
        assert len(needed) <= self._count, "the plan holds more adapters than there are slots"
        for fingerprint in filter(self._slots.__contains__, needed):
            self._slots.move_to_end(fingerprint)
        for adapter in needed.values():
            if adapter.fingerprint not in self._slots:
                self._put_in_a_slot(adapter)
        self._by_row[list(running)] = [self._slots[adapter.fingerprint] for adapter in running.values()]
        return self._by_row[rows]

    def _put_in_a_slot(self, adapter: Adapter) -> None:
        if len(self._slots) < self._count:
            slot = len(self._slots) + 1
        else:
            _, slot = self._slots.popitem(last=False)
        self._slots[adapter.fingerprint] = slot
        self._fill(slot, adapter)

    def _fill(self, slot: int, adapter: Adapter) -> None:
        for index, layer in enumerate(self._holders.linear):
            layer.fill(self._slot_rows[slot - 1], adapter.pairs.get(index, ()))
        for place, tables in enumerate(self._holders.tables):
            tables.fill(slot, adapter.tables.get(place))
        self._for_experts[slot] = slot if adapter.expert_pairs else 0
        if adapter.expert_pairs:
            for name, experts in self._holders.experts.items():
                experts.fill(slot, adapter.expert_pairs.get(name, ()))
