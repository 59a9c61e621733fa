"""Implements RMS normalisation."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, fused: bool = False) -> Tensor:
    """Normalises the last axis and multiply by `weight`, which may be of a wider dtype."""
    if fused:
        from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

        rows = x.reshape(1, -1, x.shape[-1]).to(weight.dtype)  # the kernel is only known to take three axes or more
        return FusedRMSNorm.apply(rows, weight, eps).reshape(x.shape).to(x.dtype)
    if x.dtype == weight.dtype:
        return torch.rms_norm(x, weight.shape, weight, eps)
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
