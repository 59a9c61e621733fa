"""Keeps one request's overflow from reaching another's attention.

Attention hides a key by adding a large negative number to its score, and a value by giving it a weight of zero. An
infinite or huge entry beats both. So all that enters attention is bounded, far above any sound activation and so far
below the dtype's limit that no score comes near a mask.
"""

import torch
from torch import Tensor

BOUND = 1e15


def bounded(x: Tensor, bound: float = BOUND) -> Tensor:
    """Makes the values finite, and at most `bound` in size."""
    finite = x.nan_to_num()
    return finite if bound > torch.finfo(x.dtype).max else finite.clamp(-bound, bound)


def widened(x: Tensor) -> Tensor:
    """float16 has no room for such a mask, so its attention is computed in float32."""
    return x.float() if x.dtype == torch.float16 else x


def lowest_score(dtype: torch.dtype) -> float:
    """The score is finite, so that a query that sees no key does not compute inf - inf."""
    return torch.finfo(dtype).min / 2
