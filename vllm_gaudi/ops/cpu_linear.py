"""A linear layer for the CPU that stays fast when it has few rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_ROWS = 64


def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, as an opaque op so that the choice by row count does not split a trace."""
    return torch.ops.vllm_gaudi.cpu_linear.default(x, weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() != 2 or x.shape[0] > _FEW_ROWS:
        return F.linear(x, weight, bias)
    # BLAS repacks the whole weight on each call, unless it is the left operand.
    output = torch.mm(weight, x.t()).t().contiguous()
    return output if bias is None else output.add_(bias)


_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("cpu_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("cpu_linear", _linear, "CPU")
torch.library.register_fake("vllm_gaudi::cpu_linear", F.linear, lib=_library)
