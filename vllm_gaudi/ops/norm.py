"""RMS normalisation."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, fused: bool = False) -> Tensor:
    """Normalise the last axis, and multiply by `weight` in the dtype of `weight`."""
    if fused:
        from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

        rows = x.reshape(1, -1, x.shape[-1]).to(weight.dtype)  # the kernel is only known to take three axes or more
        return FusedRMSNorm.apply(rows, weight, eps).reshape(x.shape).to(x.dtype)
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed.to(weight.dtype) * weight).to(x.dtype)
