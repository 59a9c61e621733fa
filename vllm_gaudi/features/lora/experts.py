"""Runs a layer's routed experts with adapters, in the steps that have such an adapter.

A term within an expert cannot be added around the fused kernel. So on a card, every expert runs on every token, in
groups, and a select keeps those that were chosen. The CPU runs each on its own tokens.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.lora.linear import Pair, SlotSpace, owners_of_rows
from vllm_gaudi.model.experts import HeldExperts
from vllm_gaudi.ops.moe import UNGATED, activate, with_routing
from vllm_gaudi.step.context import step_input
from vllm_gaudi.weights.share import Span

EXPERT_SLOTS_INPUT = "adapter_slots_of_experts"  # [tokens, 1]: 0 also where the adapter leaves the experts alone
_GROUP_BYTES = 512 << 20  # of a group's activations, in the largest step


class ExpertsShape(NamedTuple):
    experts: Span
    hidden: int
    inner: Span
    activation: str
    weight_on_input: bool

    @property
    def inward_count(self) -> int:
        """Says how many matrices lead into an expert. They lie side by side, and so may their ranks."""
        return 1 if self.activation == UNGATED else 2

    def bytes_in(self, space: SlotSpace) -> int:
        inward = self.inward_count * (self.hidden + self.inward_count * self.inner.length)
        outward = self.inner.length + self.hidden
        return space.slots * space.rank * self.experts.length * (inward + outward) * space.dtype.itemsize


class _Terms:
    """Holds A and B of one matrix of each expert, as [slots * rank, experts, size]."""

    def __init__(self, experts: int, sizes: tuple[int, int], rank: int, space: SlotSpace, compiler: Compiler) -> None:
        device = compiler.device.type
        self.rank = rank
        self.a, self.b = (
            torch.zeros(space.slots * rank, experts, size, dtype=space.dtype, device=device) for size in sizes
        )
        self.owners = owners_of_rows(space.slots, rank).to(device)
        self._slot_rows = [torch.arange(rank, device="cpu").add(slot * rank).to(device) for slot in range(space.slots)]
        self._store = compiler.compile(self._store_slot)

    def fill(self, slot: int, pair: Pair | None) -> None:
        halves = [torch.zeros(self.rank, *each.shape[1:], dtype=each.dtype, device="cpu") for each in (self.a, self.b)]
        for padded, half in zip(halves, pair or (), strict=False):
            padded[: len(half)] = half
        self._store(self._slot_rows[slot - 1], *(half.to(self.a.device) for half in halves))

    def _store_slot(self, slot_rows: Tensor, a: Tensor, b: Tensor) -> None:
        self.a.index_copy_(0, slot_rows, a)
        self.b.index_copy_(0, slot_rows, b)


class AdaptedExperts:
    is_needed: Callable[[], bool]  # by the running step. `AdapterSlots` sets it.

    def __init__(
        self, held: HeldExperts, shape: ExpertsShape, space: SlotSpace, most_tokens: int, compiler: Compiler
    ) -> None:
        self._listed: Any = held.listed
        self._stacked = held.stacked if held.stacked and isinstance(held.stacked.gate_up, Tensor) else None
        self._activation = shape.activation
        self._weight_on_input = shape.weight_on_input
        self._first = shape.experts.start
        self._count = shape.experts.length
        inward = shape.inward_count * shape.inner.length
        self._group = max(1, _GROUP_BYTES // (most_tokens * inward * space.dtype.itemsize))
        self._inward = _Terms(self._count, (shape.hidden, inward), shape.inward_count * space.rank, space, compiler)
        self._outward = _Terms(self._count, (shape.inner.length, shape.hidden), space.rank, space, compiler)
        self._run = self._route if compiler.device.type == "cpu" else compiler.compile(self._route)

    def fill(self, slot: int, pairs: Sequence[Pair | None]) -> None:
        """Each half of a pair is [rank, experts, size]."""
        inward, outward = pairs or (None, None)
        self._inward.fill(slot, inward)
        self._outward.fill(slot, outward)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return self._run(x, weights, ids, step_input(EXPERT_SLOTS_INPUT))

    # On a card, what follows is traced.

    def _route(self, x: Tensor, weights: Tensor, ids: Tensor, slots: Tensor) -> Tensor:
        if self._weight_on_input:  # each choice becomes a row
            slots = slots.expand_as(ids).reshape(-1, 1)
        run = self._run_chosen if x.is_cpu else self._run_all
        return with_routing(partial(run, slots), x, weights, ids, self._weight_on_input)

    def _run_all(self, slots: Tensor, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for start in range(0, self._count, self._group):
            total = total + self._run_group(x, weights, ids, slots, start, min(start + self._group, self._count))
        return total.to(x.dtype)

    def _run_chosen(self, slots: Tensor, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for place in (ids - self._first).unique().tolist():
            if 0 <= place < self._count:
                rows = (ids == self._first + place).any(1).nonzero()[:, 0]
                total[rows] += self._run_group(x[rows], weights[rows], ids[rows], slots[rows], place, place + 1)
        return total.to(x.dtype)

    def _run_group(self, x: Tensor, weights: Tensor, ids: Tensor, slots: Tensor, start: int, stop: int) -> Tensor:
        """In the products, t is a token, e an expert, r a slot's rank, h the hidden size and i the inner one."""
        gate_up, down = self._matrices(start, stop, x.dtype)
        is_chosen = ids[..., None] == torch.arange(self._first + start, self._first + stop, device=x.device)
        shares = torch.where(is_chosen, weights[..., None], 0).sum(1)
        has_biases = bool(getattr(self._listed, "down_bias", ()))

        low = torch.einsum("th,reh->ter", x, self._inward.a[:, start:stop])
        low = torch.where((slots == self._inward.owners)[:, None], low, 0)
        wide = torch.einsum("th,eih->tei", x, gate_up) + torch.einsum(
            "ter,rei->tei", low, self._inward.b[:, start:stop]
        )
        if has_biases:
            wide = wide + torch.stack(self._listed.gate_up_bias[start:stop]).to(x.dtype)
        inner = activate(wide.flatten(0, 1), self._activation).unflatten(0, (-1, stop - start))
        inner = torch.where(shares[..., None] != 0, inner * shares[..., None], 0)

        low = torch.einsum("tei,rei->ter", inner, self._outward.a[:, start:stop])
        low = torch.where((slots == self._outward.owners)[:, None], low, 0)
        output = torch.einsum("tei,ehi->th", inner, down).float()
        output = output + torch.einsum("ter,reh->th", low, self._outward.b[:, start:stop])
        if has_biases:
            output = output + shares @ torch.stack(self._listed.down_bias[start:stop]).to(x.dtype)
        return output

    def _matrices(self, start: int, stop: int, dtype: torch.dtype) -> list[Tensor]:
        if self._stacked is not None:
            stacks: Any = (self._stacked.gate_up, self._stacked.down)
            return [stack[start:stop] for stack in stacks]
        return [_stack(matrices[start:stop], dtype) for matrices in (self._listed.gate_up, self._listed.down)]


def _stack(matrices: Sequence[Any], dtype: torch.dtype) -> Tensor:
    plain = [matrix if isinstance(matrix, Tensor) else matrix.widened(dtype) for matrix in matrices]
    return plain[0][None] if len(plain) == 1 else torch.stack(plain)
