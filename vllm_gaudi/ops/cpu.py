"""Faster equivalents of two torch functions for the CPU, where decoding has few rows and every op costs."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_onednn = torch.ops.mkldnn._linear_pointwise.default if torch.backends.mkldnn.is_available() else None
_PANEL = 64  # rows of a weight, few enough to stay in a core's cache


def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. BLAS and oneDNN repack their right operand on each call, so with few rows the weight goes left."""
    if _onednn is None or x.dim() != 2 or x.dtype != torch.float32:
        return F.linear(x, weight, bias)
    (rows, inner), outer = x.shape, weight.shape[0]
    if rows > 64:
        return _onednn(x, weight, bias, "none", [], "")
    x = x.contiguous()
    if rows <= 8 and outer % _PANEL == 0:
        panels = weight.reshape(-1, _PANEL, inner)
        turned = torch.bmm(panels, x.as_strided((outer // _PANEL, inner, rows), (0, 1, inner)))
    else:
        turned = torch.mm(weight, x.t()) if rows <= 4 else _onednn(weight, x, None, "none", [], "")
    output = turned.as_strided((rows, outer), (1, rows)).contiguous()
    return output if bias is None else output.add_(bias)


def cpu_rms_norm(x: Tensor, shape: tuple[int, ...], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`torch.rms_norm`, in half as many ops."""
    if x.dtype != torch.float32 or len(shape) != 1 or weight is None or eps is None:
        return torch.rms_norm(x, shape, weight, eps)
    length = torch.linalg.vector_norm(x, 2, -1, True)
    return (x * torch.addcmul(_scalar(eps), length, length, value=1 / shape[0]).rsqrt_()).mul_(weight)


@functools.cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


FASTER = {F.linear: cpu_linear, torch.rms_norm: cpu_rms_norm}
