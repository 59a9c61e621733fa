"""Defines the low-rank term of the matrix that expands a latent into keys and values, which attention holds itself.

With an adapter, a key or value is W c + B (A c). So A c is cached beside the latent c, and attention is given matrices
that pass those few channels through. B is then applied around attention: to the queries, and to the results.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.lora.linear import SLOTS_INPUT, LowRank, Pair, SlotSpace
from vllm_gaudi.step.context import step_input


class LatentLowRank(LowRank):
    """Each token has the channels of its own slot alone. All keys that a query sees are of that slot."""

    def __init__(
        self, latent_size: int, heads: int, head_sizes: tuple[int, int], space: SlotSpace, compiler: Compiler
    ) -> None:
        """`head_sizes` are those of a key without its rotary part, and of a value."""
        super().__init__(latent_size, [heads * sum(head_sizes)], space, compiler)
        self.rank = space.rank
        self._heads = heads
        self._key_size, self._value_size = head_sizes

    # What follows is traced.

    def widen_latent(self, latent: Tensor) -> Tensor:
        return torch.cat((latent, self._own(F.linear(latent, self._a)[:, None])[:, 0]), dim=-1)

    def widen_query(self, query: Tensor) -> Tensor:
        """Takes [tokens, heads, size], whose rotary part is last."""
        plain = query[..., : self._key_size]
        low = torch.einsum("thk,rhk->thr", plain, self._b()[..., : self._key_size])
        return torch.cat((plain, self._own(low), query[..., self._key_size :]), dim=-1)

    def narrow_result(self, attended: Tensor) -> Tensor:
        """Takes and gives [tokens, heads * size]."""
        values, low = attended.unflatten(1, (self._heads, -1)).split((self._value_size, self.rank), dim=-1)
        by_slot = self._masked(low[:, :, None].expand(-1, -1, self._space.slots, -1).flatten(2))
        return (values + torch.einsum("thr,rhv->thv", by_slot, self._b()[..., self._key_size :])).flatten(1)

    def _b(self) -> Tensor:
        return self._bs[0].unflatten(1, (self._heads, -1))

    def _masked(self, by_slot: Tensor) -> Tensor:
        return torch.where((step_input(SLOTS_INPUT) == self._owners)[:, None], by_slot, 0)

    def _own(self, by_slot: Tensor) -> Tensor:
        return self._masked(by_slot).unflatten(-1, (-1, self.rank)).sum(-2)


class IdleChannels(NamedTuple):
    """It takes the term's place in a drafter, which has no adapters, so that its attention stays like its target's."""

    rank: int
    heads: int
    key_size: int

    def widen_latent(self, latent: Tensor) -> Tensor:
        return F.pad(latent, (0, self.rank))

    def widen_query(self, query: Tensor) -> Tensor:
        return torch.cat((F.pad(query[..., : self.key_size], (0, self.rank)), query[..., self.key_size :]), dim=-1)

    def narrow_result(self, attended: Tensor) -> Tensor:
        return attended.unflatten(1, (self.heads, -1))[..., : -self.rank].flatten(1)


def with_unit_rows(pair: Pair) -> Pair:
    """The further channels are then about as large as the latent's own, whose scale an FP8 cache has."""
    lengths = torch.linalg.vector_norm(pair.a.double(), dim=1, keepdim=True)
    return Pair(torch.where(lengths > 0, pair.a / lengths, 0), pair.b * lengths)
