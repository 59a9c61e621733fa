"""Loads the experts of a quantized checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_gaudi.errors import StartupError, unsupported
from vllm_gaudi.model.experts import HeldExperts, ListedExperts
from vllm_gaudi.ops import Experts
from vllm_gaudi.ops.fp8 import Fp8Matrix
from vllm_gaudi.ops.gathered_moe import StackedExperts
from vllm_gaudi.ops.moe import FUSED_ACTIVATIONS
from vllm_gaudi.ops.mxfp4 import KERNEL_DTYPE, Mxfp4Matrix
from vllm_gaudi.ops.packed import BlockMatrix, Int4Rows
from vllm_gaudi.ops.packed_moe import BlockExperts, Fp8Experts, Int4Experts, PlainMxfp4Experts, WidenedExperts
from vllm_gaudi.plugin.quantization.load_targets import (
    add_fillable_load_target,
    add_load_target,
    filled_with,
    remove_load_targets,
    tensor_names,
)
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span, in_whole_blocks
from vllm_gaudi.weights.stack import IncomingStack

_ADVICE = "Pass --enable-expert-parallel, which keeps experts whole, or lower --tensor-parallel-size."
_KINDS: dict[type, Callable[..., ListedExperts]] = {
    Tensor: Experts,
    BlockMatrix: BlockExperts,
    Int4Rows: Int4Experts,
    Fp8Matrix: Fp8Experts,
    Mxfp4Matrix: PlainMxfp4Experts,
}


class QuantizedExperts(FusedMoEMethodBase):
    def __init__(self, moe_config: FusedMoEConfig, layout: Format, packing: Packing, dummy: bool) -> None:
        super().__init__(moe_config)
        if moe_config.has_bias:
            raise unsupported("quantized experts with biases, other than in GPT-OSS's own format mxfp4,")
        self.layout = layout
        is_fused = moe_config.activation.value in FUSED_ACTIVATIONS
        without_kernels = replace(packing, fp8_kernel=False, block_kernel=None, int4_experts=False, mxfp4_kernel=False)
        self.packing = packing if is_fused else without_kernels
        self.dummy = dummy
        self.greatest_input_scale = 0.0  # of gate and up, on other ranks too, so that all round alike

    def create_weights(  # type: ignore[override]
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        **others: object,
    ) -> None:
        ranks = self.moe.tp_size
        hidden = Span(0, hidden_size, hidden_size)
        inner = Span.of_rank(
            intermediate_size_per_partition, intermediate_size_per_partition * ranks, self.moe.tp_rank, ranks
        )
        inward = Share(inner, hidden)
        outward = Share(hidden, inner)
        self.layout = in_whole_blocks(layer.layer_name, self.layout, (inward, outward), _ADVICE)

        first = first_expert(layer)
        self.own_ids = range(first, first + num_experts)

        def projections(share: Share, *names: str) -> list[list[Projection]]:
            return [
                [Projection(f"{layer.layer_name}.{expert}.{name}", share) for name in names] for expert in self.own_ids
            ]

        *gate_up, down = projection_names(layer)
        self.gate_up = IncomingStack(self.layout, projections(inward, *gate_up), self.packing)
        self.down = IncomingStack(self.layout, projections(outward, down), self.packing)

        scalars = [stored.name for stored in self.layout.needed if stored.rows is stored.columns is None]
        for target, name in self._load_targets().items():
            receive: Callable[..., bool] = partial(self._receive, name)
            receive.supports_moe_loading = True  # type: ignore[attr-defined]
            (add_fillable_load_target if name in scalars else add_load_target)(layer, target, receive)

    def _load_targets(self) -> dict[str, str]:
        names = (*tensor_names(self.layout), "bias")
        return {f"{matrix}_{name}": name for matrix in ("w13", "w2") for name in names}

    def _receive(
        self,
        name: str,
        param: nn.Parameter | None,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Says whether the expert lives here. A tensor of three axes holds all that do."""
        if name == "bias" and loaded_weight.any():  # AutoGPTQ writes zeros where the model has none
            raise unsupported("experts with biases")
        if name == "input_scale" and shard_id != "w2":
            self.greatest_input_scale = max(self.greatest_input_scale, float(loaded_weight.max()))
        if expert_id not in self.own_ids:
            return False
        matrices = (self.down if shard_id == "w2" else self.gate_up).incoming
        if loaded_weight.dim() != 3:
            matrices = [matrices[self.own_ids.index(expert_id)]]
            loaded_weight = loaded_weight[None]
        for matrix, tensor in zip(matrices, loaded_weight, strict=True):
            matrix.add(int(shard_id == "w3"), name, tensor)
        return True

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.dummy:
            self.greatest_input_scale = 1.0
            self.gate_up.make_up()
            self.down.make_up()
        else:
            self._receive_filled(layer)
        remove_load_targets(layer, self._load_targets())

    def _receive_filled(self, layer: nn.Module) -> None:
        for target, name in self._load_targets().items():
            if (value := filled_with(layer, target)) is not None:
                inward = ("w1", "w3") if self.moe.is_act_and_mul else ("w1",)
                shards = inward if target.startswith("w13") else ("w2",)
                for expert, shard in product(self.own_ids, shards):
                    self._receive(name, None, value, target, shard, expert)

    def take(self, layer: RoutedExperts) -> HeldExperts:
        gate_up: Any
        down: Any
        gate_up_stack: Any
        down_stack: Any
        gate_up, gate_up_stack = self.gate_up.take()
        down, down_stack = self.down.take()
        kind = _kind_of(layer, set(map(type, gate_up + down)))
        if kind is PlainMxfp4Experts and not (self.packing.mxfp4_kernel and self.packing.dtype == KERNEL_DTYPE):
            kind = WidenedExperts
        if kind is Fp8Experts and self.layout.input_scale:
            greatest = torch.tensor(self.greatest_input_scale * self.packing.stretch, dtype=torch.float32)
            gate_up[0] = replace(gate_up[0], input_scale=greatest.to(self.packing.device))
            if gate_up_stack is not None:
                gate_up_stack.input_scale.copy_(greatest.repeat(len(gate_up)))
        others = (layer.activation.value, first_expert(layer), layer.apply_router_weight_on_input)
        if gate_up_stack is None or down_stack is None:
            return HeldExperts(kind(gate_up, down, *others))
        return HeldExperts(kind(gate_up, down, *others), StackedExperts(gate_up_stack, down_stack, *others, len(down)))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""


def _kind_of(layer: RoutedExperts, forms: set[type]) -> Callable[..., ListedExperts]:
    for form, kind in _KINDS.items():
        if forms == {form}:
            return kind
    if Fp8Matrix in forms:
        raise StartupError(f"Only some experts of {layer.layer_name} are in FP8. Set VLLM_GAUDI_FUSED_FP8_MOE=0.")
    return WidenedExperts


def projection_names(layer: RoutedExperts) -> list[str]:
    """Gives the checkpoint's names of an expert's matrices. The last leads out."""
    return [name for name in (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name) if name]


def first_expert(layer: RoutedExperts) -> int:
    """Gives the global id of this rank's first expert."""
    return 0 if layer.expert_map is None else layer.expert_map.tolist().index(0)
