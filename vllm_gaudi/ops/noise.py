"""Makes random numbers by hashing a key, a position and an index, which needs no generator and no state."""

import torch
from torch import Tensor

_SMALL = 2.0**-8
_POSITION_STRIDE = 0x61C88647  # 2**32 over the golden ratio squared, which spreads its multiples most evenly


def exponential_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """Gives float32 [rows, count] of mean 1, from each row's key (int32 [rows, 2]) and position."""
    step_keys = keys + positions.int()[:, None] * _POSITION_STRIDE
    indexes = torch.arange(count, dtype=torch.int32, device=keys.device)
    return exponential_from_bits(_scramble(_scramble(indexes + step_keys[:, :1]) ^ step_keys[:, 1:]))


def exponential_from_bits(bits: Tensor) -> Tensor:
    """Gives -log(1 - u) for a uniform u, which is always finite and above 0.

    The rare small values are what lets an unlikely token win, so they must be precise. For those, 1 - u would round,
    and a card's log1p may be no better; the series is used instead.
    """
    uniform = ((bits & 0x7FFFFFFF).float() * 2.0**-31).clamp(2.0**-32, 1 - 2.0**-24)
    return torch.where(uniform < _SMALL, uniform * (1 + uniform / 2), -(1 - uniform).log())


def _scramble(x: Tensor) -> Tensor:
    """This is a bijection of int32 in which each input bit flips about half the output bits. Products wrap around."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)
