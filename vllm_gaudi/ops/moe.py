"""Defines the experts of a mixture-of-experts layer. Routing never changes a shape that the compiler sees."""

from collections.abc import Callable, Sequence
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
CLAMPED = "swigluoai"  # with biases; its gate is in the even rows
UNGATED = "relu2_no_mul"  # the square of a ReLU. Such an expert has no gate's rows.
KNOWN_ACTIVATIONS = (*ACTIVATIONS, CLAMPED, UNGATED)
CLAMP_LIMIT = 7.0
CLAMP_SLOPE = 1.702
_CHUNK_SIZE = 256  # the best that others have found on Gaudi 2, for few tokens and for many


@dataclass(frozen=True)
class Experts:
    """Holds the experts on this device: entry i is global expert `first + i`."""

    gate_up: list[Tensor]  # each [2 * inner, hidden], gate rows first; half of that if UNGATED
    down: list[Tensor]  # each [hidden, inner]
    activation: str = "silu"
    first: int = 0
    weight_on_input: bool = False  # routing weights scale an expert's input instead of its output
    gate_up_bias: Sequence[Tensor] = ()  # both with the activation CLAMPED, and only then
    down_bias: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        if self.activation not in KNOWN_ACTIVATIONS:
            raise ValueError(
                f"expert activation must be one of {', '.join(KNOWN_ACTIVATIONS)}, not {self.activation!r}"
            )
        if not len(self.gate_up_bias) == len(self.down_bias) == (len(self.down) if self.activation == CLAMPED else 0):
            raise ValueError(f"experts need both biases with the activation {CLAMPED}, and take none otherwise")
        if not self.gate_up or len(self.gate_up) != len(self.down):
            raise ValueError("gate_up and down need one entry for each expert, and at least one")

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, kernels: Kernels, total: int = 0) -> Tensor:
        """`total` is as in `mixture_of_experts`."""
        per_call = kernels.experts_per_call
        return mixture_of_experts(x, weights, ids, self, fused=kernels.moe, experts_per_call=per_call, total=total)


def bridge_offers_tuning() -> bool:
    arguments = torch.ops.hpu.mixture_of_experts.fused_weights._schema.arguments
    return any(argument.name == "total_experts" for argument in arguments)


def tuning(total: int) -> dict[str, int]:
    """Gives the further arguments of any form of the fused kernel."""
    return {"chunk_size": _CHUNK_SIZE, "total_experts": total} if total else {}


def mixture_of_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    *,
    fused: bool = False,
    experts_per_call: int | None = None,
    total: int = 0,
) -> Tensor:
    """Sums the experts `ids` [tokens, top_k] over `x` [tokens, hidden]. Experts that live elsewhere add nothing.

    With the `total` number of experts, here and elsewhere, the fused kernel is given its tuning arguments.
    """

    def run(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if fused and experts.activation in FUSED_CALLS:
            call = partial(FUSED_CALLS[experts.activation], x, weights, ids, experts, total)
            return in_calls(call, len(experts.down), experts_per_call)
        if x.device.type == "cpu":
            biases = [*experts.gate_up_bias, *experts.down_bias]
            local = ids - experts.first
            return torch.ops.vllm_gaudi.sorted_experts(
                x, weights, local, experts.gate_up, experts.down, biases, experts.activation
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
    """Gives the sum of `call(start, stop)` over runs of at most `per_call` experts."""
    step = per_call or experts
    parts = [call(start, min(start + step, experts)) for start in range(0, experts, step)]
    return sum(parts[1:], parts[0])


def _fused(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, total: int, start: int, stop: int) -> Tensor:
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
        **tuning(total),
    )


def _fused_clamped(
    x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, total: int, start: int, stop: int
) -> Tensor:
    return torch.ops.hpu.mixture_of_experts.bias_fused_weights(
        x,
        ids,
        weights,
        experts.gate_up[start:stop],
        experts.down[start:stop],
        experts.gate_up_bias[start:stop],
        experts.down_bias[start:stop],
        permuted_weights=True,
        experts_min=experts.first + start,
        experts_max=experts.first + stop - 1,
        **tuning(total),
    )


def _fused_ungated(
    x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, total: int, start: int, stop: int
) -> Tensor:
    """The kernel needs a gate. A ReLU's square is that ReLU times its input, so each matrix serves as its own."""
    up = experts.gate_up[start:stop]
    return torch.ops.hpu.mixture_of_experts.default(
        x,
        ids,
        weights,
        up,
        up,
        experts.down[start:stop],
        True,  # permuted_weights
        "relu",
        experts.first + start,
        experts.first + stop - 1,
        **tuning(total),
    )


FUSED_CALLS = {**dict.fromkeys(FUSED_ACTIVATIONS, _fused), CLAMPED: _fused_clamped, UNGATED: _fused_ungated}


def activate(gate_and_up: Tensor, activation: str) -> Tensor:
    if activation == UNGATED:
        return F.relu(gate_and_up).square()
    if activation != CLAMPED:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up
    gate, up = gate_and_up.unflatten(1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=CLAMP_LIMIT)
    return (up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1) * gate * (CLAMP_SLOPE * gate).sigmoid()


def _one_expert(x: Tensor, experts: Experts, index: int, linear: Callable[..., Tensor]) -> Tensor:
    if experts.activation != CLAMPED:
        return linear(activate(linear(x, experts.gate_up[index]), experts.activation), experts.down[index])
    inner = activate(linear(x, experts.gate_up[index], experts.gate_up_bias[index]), CLAMPED)
    return linear(inner, experts.down[index], experts.down_bias[index])


def _dense(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
    """Runs every expert on every token, which is slow, but static and free of special kernels."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in range(len(experts.down)):
        share = torch.where(ids == experts.first + index, weights, 0).sum(-1, keepdim=True)
        total = total + _one_expert(x, experts, index, F.linear) * share
    return total.to(x.dtype)


@torch.library.custom_op("vllm_gaudi::sorted_experts", mutates_args=(), device_types="cpu")
def _sorted_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    biases: list[Tensor],
    activation: str,
) -> Tensor:
    """Runs each expert on its own tokens only. Those sizes depend on the data, so the compiler must not look inside."""
    experts = Experts(gate_up, down, activation, 0, False, biases[: len(down)], biases[len(down) :])
    chosen, order = ids.flatten().sort()
    present, counts = chosen.unique_consecutive(return_counts=True)
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert, picks in zip(present.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < len(down):
            rows = picks // ids.shape[1]
            output = _one_expert(x[rows], experts, expert, cpu_linear)
            total.index_add_(0, rows, (output * weights.flatten()[picks, None]).float())
    return total.to(x.dtype)


_sorted_experts.register_fake(lambda x, *_: x.new_empty(x.shape))
