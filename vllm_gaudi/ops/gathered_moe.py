"""Runs the experts of a few tokens by gathering those that are chosen.

The fused kernel takes time for each expert that it holds, chosen or not. Here each choice of each token gets a copy of
its expert, and all are multiplied at once.

A *stack* is a matrix of any form whose tensors have one more axis in front, for the experts.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_gaudi.ops.fp8 import Fp8Matrix, kernel_dtype, product_of_codes, rounded
from vllm_gaudi.ops.gather import gather_rows
from vllm_gaudi.ops.moe import activate, with_routing
from vllm_gaudi.ops.packed import Int4Matrix, ScaledMatrix, tensors_of, view_of, with_each_tensor
from vllm_gaudi.ops.packed_moe import Widenable

Stack = Widenable | Fp8Matrix


@dataclass(frozen=True)
class StackedExperts:
    """These work as `Experts` do."""

    gate_up: Stack
    down: Stack
    activation: str
    first: int
    weight_on_input: bool
    count: int
    gate_up_bias: Tensor | None = None  # [experts, rows]
    down_bias: Tensor | None = None

    @property
    def expert_bytes(self) -> int:
        return sum(tensor.nbytes for stack in (self.gate_up, self.down) for tensor in tensors_of(stack)) // self.count

    def run(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return with_routing(self._run_choices, x, weights, ids, self.weight_on_input)

    def _run_choices(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        places = ids - self.first
        is_here = (places >= 0) & (places < self.count)
        chosen = torch.where(is_here, places, 0).flatten()
        inputs = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)
        inner = activate(_linear(inputs, self.gate_up, self.gate_up_bias, chosen), self.activation)
        outputs = _linear(inner, self.down, self.down_bias, chosen).unflatten(0, ids.shape)
        return torch.where(is_here[..., None], outputs.float() * weights[..., None], 0).sum(1).to(x.dtype)


def views_of(stack: Stack) -> list:
    """Gives each expert's matrix, in the stack's own memory."""
    return [view_of(stack, index) for index in range(len(tensors_of(stack)[0]))]


def _linear(x: Tensor, stack: Stack, biases: Tensor | None, chosen: Tensor) -> Tensor:
    """Row i of `x` goes through the matrix `chosen[i]`."""
    own = with_each_tensor(stack, lambda tensor: gather_rows(tensor, chosen))
    if isinstance(own, Fp8Matrix):
        codes, scales = rounded(x, None if own.input_scale is None else own.input_scale[:, None], own.limit)
        products = product_of_codes(codes[:, None], own.codes, torch.float32, transposed=True)[:, 0]
        output = (products * scales * own.scales).to(x.dtype)
    elif isinstance(own, (Tensor, Int4Matrix)):
        output = torch.bmm(x[:, None], _widened(own, x.dtype).mT)[:, 0]
    else:  # vector ops widen these, and can sum as they go, where a product would need a widened copy
        output = (x[:, None] * _widened(own, kernel_dtype(x.dtype))).sum(-1, dtype=torch.float32).to(x.dtype)
    return output if biases is None else output + biases.index_select(0, chosen).to(x.dtype)


def _widened(stack: Widenable, dtype: torch.dtype) -> Tensor:
    """Gives [matrices, rows, columns]. They are widened as one matrix."""
    if isinstance(stack, Tensor):
        return stack
    count = stack.codes.shape[0]
    if isinstance(stack, ScaledMatrix) and stack.groups is not None:
        stack = _with_a_scale_for_each_weight(stack, stack.groups)
    joined = with_each_tensor(stack, lambda tensor: tensor.flatten(0, 1))
    if not isinstance(joined, Int4Matrix):
        return joined.widened(dtype).unflatten(0, (count, -1))
    if isinstance(stack, Int4Matrix) and stack.groups is not None:
        first_groups = torch.arange(count, dtype=stack.groups.dtype, device=stack.groups.device) * stack.scales.shape[1]
        joined = replace(joined, groups=(stack.groups + first_groups[:, None]).flatten())
    return joined.widened(dtype).T.unflatten(0, (count, -1)).mT  # these are stored transposed, so they lie side by side


def _with_a_scale_for_each_weight(stack: ScaledMatrix, groups: Tensor) -> ScaledMatrix:
    """Each of its matrices groups the columns in its own way."""
    places = groups.long()[:, None].expand_as(stack.codes)
    zeros = None if stack.zeros is None else stack.zeros.gather(2, places)
    return ScaledMatrix(stack.codes, stack.scales.gather(2, places), zeros)
