"""Runs a layer's routed experts on a card, as a launch of their own.

They are slow to compile, so they hide behind the opaque op, and compile once for each size of a step's tokens. Every
row costs them time, so the smallest steps take only as many as are real, down to one.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import Kernels
from vllm_gaudi.ops.gathered_moe import StackedExperts
from vllm_gaudi.step.buckets import Buckets, round_up
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored


class ListedExperts(Protocol):
    """Each has tensors of its own, or views, as the fused kernel takes them."""

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels, total: int = 0) -> Tensor: ...


class HeldExperts(NamedTuple):
    listed: ListedExperts
    stacked: StackedExperts | None = None  # the same memory


class Detour(Protocol):
    """It is another way to run a layer's experts, which some steps need."""

    def is_needed(self) -> bool: ...

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor: ...


class LayerExperts:
    opaque: Opaque
    detour: Detour | None = None

    def __init__(self, held: HeldExperts, kernels: Kernels, total: int, most_gathered: int, compiler: Compiler) -> None:
        """`total` experts are here and on other ranks. Up to `most_gathered` tokens gather theirs."""
        self.most_gathered = most_gathered
        # Like layers share a graph, so this is how the op tells them apart.
        self.tag = torch.empty(2, dtype=torch.int32, device=compiler.device.type)
        self._listed, self._stacked = held
        self._kernels = kernels
        self._nowhere = total  # to the kernel, it is one more expert on another rank
        self.padding_id = self._nowhere if kernels.moe_tuning else 0
        self._total = total + 1 if kernels.moe_tuning else 0
        self.run_listed = compiler.compile(self._run_listed)
        self.run_gathered = compiler.compile(self._run_gathered)

    # What follows is traced.

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self._kernels.moe_tuning:
            ids = torch.where(current_step().slot_mapping[:, None] > 0, ids, self._nowhere)
        return self.opaque.call(x, (self.tag,), (weights, ids))

    def _run_listed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return self._listed.run(x, weights, ids, self._kernels, self._total)

    def _run_gathered(self, x: Tensor, weights: Tensor, ids: Tensor, row_range: Tensor) -> Tensor:
        assert self._stacked is not None
        output = self._stacked.run(*[by_token.index_select(0, row_range) for by_token in (x, weights, ids)])
        return torch.zeros_like(x).index_copy(0, row_range, output)


class ExpertsOp(Opaque):
    def __init__(self, layers: Sequence[LayerExperts], buckets: Buckets, compiler: Compiler) -> None:
        super().__init__(None)
        self._by_tag = {layer.tag.untyped_storage(): layer for layer in layers}
        self._index_range = compiler.index_range
        self._most_tokens = buckets.tokens[-1]
        # Any larger step is at least half real.
        smallest = (buckets.rows[0], buckets.rows[0] * buckets.limits.decode_query_len, buckets.tokens[0])
        self._fewer_rows = {size: [1 << power for power in range((size - 1).bit_length())] for size in smallest}
        for layer in layers:
            layer.opaque = self

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        layer = self._by_tag[stored[0].untyped_storage()]
        weights, ids = extras
        assert weights is not None and ids is not None
        tokens = inputs.shape[0]
        ladder = (*(rows for rows in self._fewer_rows.get(tokens, ()) if rows <= layer.most_gathered), tokens)

        def run_rows(rows: int) -> Tensor:
            if rows > layer.most_gathered:
                return layer.run_listed(inputs, weights, ids)
            return layer.run_gathered(inputs, weights, ids, self._index_range(rows, "expert rows"))

        real_tokens = current_step().real_tokens
        if real_tokens is not None:
            if layer.detour and layer.detour.is_needed():
                return layer.detour(inputs, weights, ids)
            return run_rows(round_up(ladder, real_tokens))
        if layer.detour:
            layer.detour(inputs, weights, ids)
        for rows in ladder[:-1]:
            run_rows(rows)
        if tokens == self._most_tokens and 0 < layer.most_gathered < tokens:
            run_rows(layer.most_gathered)  # since only the largest step's memory is measured
        return run_rows(tokens)
