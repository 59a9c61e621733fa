"""Defines faster equivalents of two torch functions for the CPU, where decoding has few rows and every op costs."""

import functools
import math
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_onednn: Any = torch.ops.mkldnn._linear_pointwise.default if torch.backends.mkldnn.is_available() else None
_HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
    torch.ops.quantized, "linear_prepack_fp16"
)
_PANEL = 64  # rows of a weight, few enough to stay in a core's cache
_WEIGHT_FIRST_ROWS = 64  # up to here, repacking the weight costs more than turning the result
_FEW_ROWS = 128  # up to here, a product's time goes to reading the weight
_halves: dict[
    int, tuple[Tensor, Tensor]
] = {}  # by a weight's id: its packed copy, and the factor that undoes the scaling


def halve(weight: Tensor) -> bool:
    """Gives `cpu_linear` a 16-bit copy of a float32 weight, if that loses no bit.

    The weight must not change before `forget_halves`.

    That holds for most weights that were published in 16 bits. Products stay in float32, and read half the memory.
    """
    values = weight.data
    if not (_HAS_FBGEMM and values.dtype == torch.float32 and values.numel()):
        return False
    exponent = 15 - math.frexp(float(values.abs().max()))[1]  # moves the values to the top of float16's short range
    if abs(exponent) > 64:
        return False
    scaled = (values * 2.0**exponent).half().float()
    if not (scaled.isfinite().all() and torch.equal(scaled * 2.0**-exponent, values)):
        return False
    _halves[id(weight)] = torch.ops.quantized.linear_prepack_fp16(scaled, None), _scalar(2.0**-exponent)
    weakref.finalize(weight, _halves.pop, id(weight), None)
    return True


def forget_halves() -> None:
    _halves.clear()


def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes what `F.linear` does."""
    if _onednn is None or x.dim() < 2 or x.dtype != torch.float32:
        return F.linear(x, weight, bias)
    if x.dim() > 2:
        return cpu_linear(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    half = _halves.get(id(weight))
    if half and len(x) <= _FEW_ROWS:
        output = torch.ops.quantized.linear_dynamic_fp16.default(x, half[0]).mul_(half[1])
    elif len(x) <= _WEIGHT_FIRST_ROWS:
        output = _weight_first(x.contiguous(), weight)
    else:
        return _onednn(x, weight, bias, "none", [], "")
    return output if bias is None else output.add_(bias)


def _weight_first(x: Tensor, weight: Tensor) -> Tensor:
    """BLAS and oneDNN repack their right operand on each call, so with few rows the weight goes left."""
    rows, inner = x.shape
    outer = weight.shape[0]
    if rows <= 8 and outer % _PANEL == 0:
        panels = weight.reshape(-1, _PANEL, inner)
        turned = torch.bmm(panels, x.as_strided((outer // _PANEL, inner, rows), (0, 1, inner)))
    else:
        turned = torch.mm(weight, x.t()) if rows <= 4 else _onednn(weight, x, None, "none", [], "")
    return turned.as_strided((rows, outer), (1, rows)).contiguous()


def cpu_rms_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Computes what `torch.rms_norm` does, in half as many ops."""
    if x.dtype != torch.float32 or len(shape) != 1 or weight is None or eps is None:
        return torch.rms_norm(x, shape, weight, eps)
    length = torch.linalg.vector_norm(x, 2, -1, True)
    return (x * torch.addcmul(_scalar(eps), length, length, value=1 / shape[0]).rsqrt_()).mul_(weight)


@functools.cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


FASTER = {F.linear: cpu_linear, torch.rms_norm: cpu_rms_norm}
