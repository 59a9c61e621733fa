"""Has attention in transformers' own code turn its queries and keys with the fused kernel.

Each model's file has a function of one name for that. It is replaced only if it is found to compute what the kernel
does, and the replacement leaves tensors on the host to the original.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vllm_gaudi.ops.rotary import fused_rotary, rotary

_NAME = "apply_rotary_pos_emb"
_PARAMETERS = ["q", "k", "cos", "sin"]
_HEAD_SIZE = 8  # of the trial

Turn = Callable[..., tuple[Tensor, Tensor]]  # takes and gives queries and keys as [batch, heads, tokens, head_size]


def fuse_rotations(model: nn.Module) -> None:
    for file in {sys.modules[type(layer).__module__] for layer in model.modules()}:
        own = getattr(file, _NAME, None)
        if not inspect.isfunction(own) or own.__module__ == __name__:
            continue
        if list(inspect.signature(own).parameters)[:4] != _PARAMETERS:
            continue
        for interleaved in (False, True):
            if _turns_as_the_kernel(own, interleaved):
                setattr(file, _NAME, _fused(own, interleaved))


def _turns_as_the_kernel(turn: Turn, interleaved: bool) -> bool:
    """Tries it on whole heads, and then on a part of each, which a function need not take."""
    results = []
    with torch.device("cpu"), contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        results.append(_agrees(turn, interleaved, _HEAD_SIZE // 2))
        results.append(_agrees(turn, interleaved, _HEAD_SIZE // 4))
    return bool(results) and all(results)


def _agrees(turn: Turn, interleaved: bool, pairs: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 3, 2, _HEAD_SIZE, generator=generator, dtype=torch.float32)
    cos, sin = torch.randn(2, 3, pairs, generator=generator, dtype=torch.float32)
    by_feature = [table.repeat_interleave(2, -1) if interleaved else table.repeat(1, 2) for table in (cos, sin)]
    theirs = turn(_by_head(query), _by_head(key), *(table[None] for table in by_feature))
    ours = [_by_head(rotary(x, cos, sin, interleaved=interleaved)) for x in (query, key)]
    return all(torch.allclose(their, our, atol=1e-5) for their, our in zip(theirs, ours, strict=True))


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _fused(own: Turn, interleaved: bool) -> Turn:
    def turn(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        is_as_tried = q.dim() == 4 and q.shape[0] == 1 and cos.dim() == 3 and not (args or kwargs)
        if q.is_cpu or not is_as_tried or cos.dtype != q.dtype:
            return own(q, k, cos, sin, *args, **kwargs)
        tables = (cos.transpose(0, 1), sin.transpose(0, 1))
        query = fused_rotary(q[0].transpose(0, 1), *tables, interleaved)
        key = fused_rotary(k[0].transpose(0, 1), *tables, interleaved)
        return _by_head(query), _by_head(key)

    return turn
