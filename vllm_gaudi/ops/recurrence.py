"""Defines the linear recurrences of state layers, in float32.

Each head's state is a matrix [key size, value size]. A token decays it, adds its key times a value, and reads it with
its query. Mamba2 adds the value as it is. A delta net first takes away what the state already says for that key.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.l2_norm import L2Form, l2_norm

CHUNK = 64  # tokens of a prompt that are worked on at once


class Terms(NamedTuple):
    """Each term's shape begins with [tokens, heads]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor | None = None  # a delta net's: how much of the old value is replaced
    bypass: Tensor | None = None  # added to the result


@dataclass(frozen=True)
class Recurrence:
    heads: int
    key_heads: int
    key_size: int
    value_size: int

    def terms(self, convolved: Tensor, gates: Tensor, *weights: Tensor) -> Terms:
        """Makes the terms from the convolution's result, the rest of the layer's input, and the heads' weights."""
        raise NotImplementedError

    def terms_of_run(self, convolved: Tensor, gates: Tensor, *weights: Tensor) -> Terms:
        """Makes the terms for consecutive tokens of a prompt."""
        return self.terms(convolved, gates, *weights)

    def _for_each_head(self, by_key_head: Tensor) -> Tensor:
        grouped = by_key_head[:, :, None].expand(-1, -1, self.heads // self.key_heads, -1)
        return grouped.flatten(1, 2)


@dataclass(frozen=True)
class Mamba2(Recurrence):
    def terms(self, convolved: Tensor, gates: Tensor, *weights: Tensor) -> Terms:
        rate, step_bias, bypass = weights
        keys = self.key_heads * self.key_size
        x, key, query = convolved.split((self.heads * self.value_size, keys, keys), dim=1)
        x = x.unflatten(1, (self.heads, -1))
        query, key = (self._for_each_head(each.unflatten(1, (self.key_heads, -1))) for each in (query, key))
        step = F.softplus(gates + step_bias)
        return Terms(query, key, x * step[..., None], step * rate, bypass=x * bypass[:, None])


@dataclass(frozen=True)
class DeltaNet(Recurrence):
    norm_of_runs: L2Form = "plain"

    def terms(self, convolved: Tensor, gates: Tensor, *weights: Tensor) -> Terms:
        return self._terms("plain", convolved, gates, *weights)

    def terms_of_run(self, convolved: Tensor, gates: Tensor, *weights: Tensor) -> Terms:
        return self._terms(self.norm_of_runs, convolved, gates, *weights)

    def _terms(self, norm: L2Form, convolved: Tensor, gates: Tensor, *weights: Tensor) -> Terms:
        rate, step_bias = weights
        keys = self.key_heads * self.key_size
        query_and_key, value = convolved.split((2 * keys, self.heads * self.value_size), dim=1)
        units = l2_norm(query_and_key.unflatten(1, (2 * self.key_heads, -1)), norm)
        query, key = (self._for_each_head(each) for each in units.chunk(2, dim=1))
        strength, step = gates.chunk(2, dim=1)
        log_decay = F.softplus(step + step_bias) * rate
        return Terms(
            query * self.key_size**-0.5, key, value.unflatten(1, (self.heads, -1)), log_decay, strength.sigmoid()
        )


def advance_one(terms: Terms, states: Tensor) -> tuple[Tensor, Tensor]:
    """Advances by one token each, where every token has a state of its own.

    Gives [tokens, heads, value size], and the new states.
    """
    states = states * terms.log_decay.exp()[..., None, None]
    value = terms.value
    if terms.strength is not None:
        value = (value - _read(states, terms.key)) * terms.strength[..., None]
    states = states + terms.key[..., None] * value[..., None, :]
    return _with_bypass(terms, _read(states, terms.query)), states


def _read(states: Tensor, probes: Tensor) -> Tensor:
    """On a card, a product of one row would idle the matrix engines, and part the passes over the states."""
    if states.is_cpu:
        return (probes[..., None, :] @ states).squeeze(-2)
    return (states * probes[..., None]).sum(-2)


def advance_run(terms: Terms, real: Tensor, state: Tensor, chunk_size: int = CHUNK) -> tuple[Tensor, Tensor]:
    """Advances one state by consecutive tokens, whose number is a multiple of `chunk_size`.

    Those that are not `real` [tokens, 1 or heads] leave it alone.
    """

    def by_chunk(x: Tensor) -> Tensor:
        """Turns [tokens, heads, ...] into [chunks, heads, chunk size, ...]."""
        return x.unflatten(0, (-1, chunk_size)).transpose(1, 2)

    query, value = by_chunk(terms.query), by_chunk(terms.value)
    key = by_chunk(torch.where(real[..., None], terms.key, 0))
    decayed = by_chunk(torch.where(real, terms.log_decay, 0)).cumsum(-1)[..., None]  # since the chunk began
    places = torch.arange(chunk_size, dtype=torch.int32, device=real.device)
    between = torch.where(places[:, None] >= places, decayed - decayed.mT, -torch.inf).exp()  # [query, key]

    erased = None  # times the chunk's first state: what each token takes away from its value
    if terms.strength is not None:
        strength = by_chunk(terms.strength)[..., None]
        solver = _invert_unit_lower(key @ key.mT * between * strength, places)
        value = solver @ (value * strength)
        erased = solver @ (key * strength * decayed.exp())

    scores = query @ key.mT * between
    query = query * decayed.exp()
    whole = decayed[..., -1:, :]
    key = (key * (whole - decayed).exp()).mT
    kept = whole.exp()
    outputs = []
    for chunk in range(len(query)):
        added = value[chunk] if erased is None else value[chunk] - erased[chunk] @ state
        outputs.append(query[chunk] @ state + scores[chunk] @ added)
        state = state * kept[chunk] + key[chunk] @ added
    return _with_bypass(terms, torch.cat(outputs, dim=1).transpose(0, 1)), state


def _invert_unit_lower(matrix: Tensor, places: Tensor) -> Tensor:
    """Gives the inverse of the identity plus what lies below the diagonal.

    Each round joins pairs of inverted diagonal blocks.

    A series in powers of the matrix would need as many products, but cancels badly where keys repeat.
    """
    inverse = (places[:, None] == places).float()
    size = 1
    while size < len(places):
        blocks = places // size
        joins = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ torch.where(joins, matrix, 0) @ inverse
        size *= 2
    return inverse


def _with_bypass(terms: Terms, output: Tensor) -> Tensor:
    return output if terms.bypass is None else output + terms.bypass
