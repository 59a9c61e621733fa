"""Rotary position embedding."""

import torch
from torch import Tensor


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, fused: bool = False) -> Tensor:
    """Rotate [tokens, heads, head_size] by `cos` and `sin` [tokens, pairs]; features past 2 * pairs pass through.

    Pairs are (i, i + pairs) as in NeoX and Llama, or (2i, 2i + 1) as in GPT-J if `interleaved`.
    """
    width = 2 * cos.shape[-1]
    if width < x.shape[-1]:
        turned = rotary(x[..., :width], cos, sin, interleaved=interleaved, fused=fused)
        return torch.cat((turned, x[..., width:]), dim=-1)

    cos, sin = cos[:, None], sin[:, None]
    if fused:
        from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb

        mode = RotaryPosEmbeddingMode.PAIRWISE if interleaved else RotaryPosEmbeddingMode.BLOCKWISE
        return apply_rotary_pos_emb(x, _pair(cos, cos, interleaved), _pair(sin, sin, interleaved), None, 0, mode)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return _pair(first * cos - second * sin, second * cos + first * sin, interleaved)


def _pair(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), dim=-1).flatten(-2) if interleaved else torch.cat((first, second), dim=-1)
