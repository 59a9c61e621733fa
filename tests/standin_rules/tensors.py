"""Small inputs on the stand-in."""

import torch


def ramp(*shape, dtype=torch.float32):
    """0, 1, 2, ... in that shape."""
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype).to("hpu")


def indices(*values):
    return torch.tensor(values).to("hpu")


def bucketed(tensor):
    """With a symbolic first axis."""
    torch._dynamo.mark_dynamic(tensor, 0)
    return tensor
