"""Has attention in transformers' own code turn its queries and keys with the fused kernel.

Each model's file has a function of one name for that. It is replaced only if it is found to compute what the kernel
does, and the replacement leaves tensors on the host to the original.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_gaudi.ops.rotary import fused_rotary, rotary

_NAME = "apply_rotary_pos_emb"
_HEAD_SIZE = 8  # of the trial

Turn = Callable[..., tuple[Tensor, Tensor]]  # takes and gives queries and keys as [batch, heads, tokens, head_size]


class _Form(NamedTuple):
    """Says whether a pair's two features are neighbours, in a head and in the tables that the function is given."""

    interleaved: bool
    tables_interleaved: bool


_FORMS = (_Form(False, False), _Form(True, True), _Form(True, False))


def fuse_rotations(model: nn.Module) -> None:
    for file in {sys.modules[type(layer).__module__] for layer in model.modules()}:
        own = getattr(file, _NAME, None)  # a function, or a layer if the package `kernels` is installed
        if not callable(own) or own.__module__ == __name__:
            continue
        for form in _FORMS:
            if _turns_as_the_kernel(own, form):
                setattr(file, _NAME, _fused(own, form))


def _turns_as_the_kernel(turn: Turn, form: _Form) -> bool:
    """Tries it on whole heads, and then on a part of each, which a function need not take."""
    results = []
    with torch.device("cpu"), contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        results.append(_agrees(turn, form, _HEAD_SIZE // 2))
        results.append(_agrees(turn, form, _HEAD_SIZE // 4))
    return bool(results) and all(results)


def _agrees(turn: Turn, form: _Form, pairs: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 3, 2, _HEAD_SIZE, generator=generator, dtype=torch.float32)
    cos, sin = torch.randn(2, 3, pairs, generator=generator, dtype=torch.float32)
    tables = [each.repeat_interleave(2, -1) if form.tables_interleaved else each.repeat(1, 2) for each in (cos, sin)]
    theirs = turn(_by_head(query), _by_head(key), *(table[None] for table in tables))
    ours = [_by_head(rotary(x, cos, sin, interleaved=form.interleaved)) for x in (query, key)]
    return all(torch.allclose(their, our, atol=1e-5) for their, our in zip(theirs, ours, strict=True))


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _fused(own: Turn, form: _Form) -> Turn:
    def for_the_kernel(table: Tensor) -> Tensor:
        if form.interleaved and not form.tables_interleaved:
            table = torch.stack(table.chunk(2, dim=-1), dim=-1).flatten(-2)
        return table.transpose(0, 1)

    def turn(*args: Tensor, **kwargs: object) -> tuple[Tensor, Tensor]:
        if len(args) != 4 or kwargs:
            return own(*args, **kwargs)
        query, key, cos, sin = args
        is_as_tried = query.dim() == 4 and query.shape[0] == 1 and cos.dim() == 3 and cos.dtype == query.dtype
        if query.is_cpu or not is_as_tried:
            return own(*args)
        tables = (for_the_kernel(cos), for_the_kernel(sin))
        query = fused_rotary(query[0].transpose(0, 1), *tables, form.interleaved)
        key = fused_rotary(key[0].transpose(0, 1), *tables, form.interleaved)
        return _by_head(query), _by_head(key)

    return turn
