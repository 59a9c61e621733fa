"""Turns floats of 4 bits into FP8, which holds each exactly, and back. It works on their bytes, for speed.

The sizes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6. From size 2 on, FP8 has them at even steps of its code.
"""

import torch
from torch import Tensor

from vllm_gaudi.ops.fp8 import FP8

_HALF = 0x30  # FP8's code of 0.5
_STEP = 4


def widen_to_fp8(pairs: Tensor) -> Tensor:
    """Each byte holds two numbers, the first in its low bits."""
    numbers = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1)
    sizes = numbers & 7
    codes = sizes.clamp(max=1) * _HALF + (sizes > 1) * sizes * _STEP
    return (codes | ((numbers & 8) << 4)).view(FP8)


def narrow_to_pairs(numbers: Tensor) -> Tensor:
    codes = numbers.view(torch.uint8)
    unsigned = codes & 127
    sizes = (unsigned.clamp(min=_HALF) - _HALF) // _STEP + (unsigned == _HALF)
    narrow = sizes | ((codes >> 4) & 8)
    return narrow[:, 0::2] | (narrow[:, 1::2] << 4)
