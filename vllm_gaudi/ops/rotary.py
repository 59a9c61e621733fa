"""Defines rotary position embedding."""

from collections.abc import Callable

import torch
from torch import Tensor


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, fused: bool = False) -> Tensor:
    """Rotates [tokens, heads, head_size] by `cos` and `sin` [tokens, pairs]; features past 2 * pairs pass through.

    Pairs are (i, i + pairs) as in NeoX and Llama, or (2i, 2i + 1) as in GPT-J if `interleaved`.
    """
    return rotation(cos, sin, interleaved, fused)(x)


def rotation(cos: Tensor, sin: Tensor, interleaved: bool, fused: bool) -> Callable[[Tensor], Tensor]:
    """Gives `rotary` for several tensors, such as queries and keys, which then share the preparation of the tables."""
    width = 2 * cos.shape[-1]
    cos = cos[:, None]
    sin = sin[:, None]
    if fused:
        cos = _pair(cos, cos, interleaved)
        sin = _pair(sin, sin, interleaved)
        return lambda x: fused_rotary(x, cos, sin, interleaved)

    def rotate(x: Tensor) -> Tensor:
        if width < x.shape[-1]:
            return torch.cat((rotate(x[..., :width]), x[..., width:]), dim=-1)
        first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        return _pair(first * cos - second * sin, second * cos + first * sin, interleaved)

    return rotate


def fused_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Calls the card's kernel. The tables are [tokens, 1, features], with each pair's value for both its features."""
    from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb

    width = cos.shape[-1]
    if width < x.shape[-1]:
        return torch.cat((fused_rotary(x[..., :width], cos, sin, interleaved), x[..., width:]), dim=-1)
    mode = RotaryPosEmbeddingMode.PAIRWISE if interleaved else RotaryPosEmbeddingMode.BLOCKWISE
    return apply_rotary_pos_emb(x, cos, sin, None, 0, mode)


def _pair(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), dim=-1).flatten(-2) if interleaved else torch.cat((first, second), dim=-1)
