"""The experts of a mixture-of-experts layer. Routing never changes a shape that the compiler sees."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.cpu import cpu_linear
from vllm_gaudi.ops.kernels import Kernels

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
FUSED_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu", "relu": "relu"}  # the kernel has no exact GELU


@dataclass(frozen=True)
class Experts:
    """The experts on this device: entry i is global expert `first + i`."""

    gate_up: list[Tensor]  # each [2 * inner, hidden], gate rows first
    down: list[Tensor]  # each [hidden, inner]
    activation: str = "silu"
    first: int = 0
    weight_on_input: bool = False  # routing weights scale an expert's input instead of its output

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"expert activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}")
        if not self.gate_up or len(self.gate_up) != len(self.down):
            raise ValueError("gate_up and down need one entry for each expert, and at least one")

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels) -> Tensor:
        return mixture_of_experts(x, weights, ids, self, fused=kernels.moe, experts_per_call=kernels.experts_per_call)


def mixture_of_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    *,
    fused: bool = False,
    experts_per_call: int | None = None,
) -> Tensor:
    """Sum the experts `ids` [tokens, top_k] over `x` [tokens, hidden]. Experts that live elsewhere add nothing."""

    def run(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if fused and experts.activation in FUSED_ACTIVATIONS:
            return in_calls(partial(_fused, x, weights, ids, experts), len(experts.down), experts_per_call)
        if x.device.type == "cpu":
            local = ids - experts.first
            return torch.ops.vllm_gaudi.sorted_experts(
                x, weights, local, experts.gate_up, experts.down, experts.activation
            )
        return _dense(x, weights, ids, experts)

    return with_routing(run, x, weights, ids, experts.weight_on_input)


def with_routing(
    run: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, weights: Tensor, ids: Tensor, weight_on_input: bool
) -> Tensor:
    """`run` takes weights in the dtype of `x` and int64 ids, and weighs the experts' outputs."""
    weights = weights.to(x.dtype)
    ids = ids.long()
    if not weight_on_input:
        return run(x, weights, ids)
    # Each of a token's choices has its own input, so each becomes a row.
    scaled = (x[:, None] * weights[..., None]).flatten(0, 1)
    ids = ids.reshape(-1, 1)
    return run(scaled, torch.ones_like(ids, dtype=x.dtype), ids).unflatten(0, weights.shape).sum(1)


def in_calls(call: Callable[[int, int], Tensor], experts: int, per_call: int | None) -> Tensor:
    """The sum of `call(start, stop)` over runs of at most `per_call` experts."""
    step = per_call or experts
    parts = [call(start, min(start + step, experts)) for start in range(0, experts, step)]
    return sum(parts[1:], parts[0])


def _fused(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, start: int, stop: int) -> Tensor:
    return torch.ops.hpu.mixture_of_experts.fused_weights(
        x,
        ids,
        weights,
        experts.gate_up[start:stop],
        experts.down[start:stop],
        True,  # permuted_weights
        FUSED_ACTIVATIONS[experts.activation],
        experts.first + start,
        experts.first + stop - 1,  # the kernel's range is inclusive
    )


def _dense(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
    """Every expert on every token: slow, but static and free of special kernels."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for index, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True)):
        gate, up = F.linear(x, gate_up).chunk(2, dim=-1)
        share = torch.where(ids == experts.first + index, weights, 0).sum(-1, keepdim=True)
        total = total + F.linear(ACTIVATIONS[experts.activation](gate) * up, down) * share
    return total.to(x.dtype)


@torch.library.custom_op("vllm_gaudi::sorted_experts", mutates_args=(), device_types="cpu")
def _sorted_experts(
    x: Tensor, weights: Tensor, ids: Tensor, gate_up: list[Tensor], down: list[Tensor], activation: str
) -> Tensor:
    """Each expert on its own tokens only. Those sizes depend on the data, so the compiler must not look inside."""
    chosen, order = ids.flatten().sort()
    present, counts = chosen.unique_consecutive(return_counts=True)
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert, picks in zip(present.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < len(down):
            rows = picks // ids.shape[1]
            gate, up = cpu_linear(x[rows], gate_up[expert]).chunk(2, dim=-1)
            output = cpu_linear(ACTIVATIONS[activation](gate) * up, down[expert])
            total.index_add_(0, rows, (output * weights.flatten()[picks, None]).float())
    return total.to(x.dtype)


_sorted_experts.register_fake(lambda x, *_: x.new_empty(x.shape))
