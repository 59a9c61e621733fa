"""Loads the experts of a quantized checkpoint, each into matrices of its own."""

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
from vllm_gaudi.ops import Experts
from vllm_gaudi.ops.fp8 import Fp8Matrix
from vllm_gaudi.ops.moe import FUSED_ACTIVATIONS
from vllm_gaudi.ops.packed import BlockMatrix
from vllm_gaudi.ops.packed_moe import BlockExperts, Fp8Experts, WidenedExperts
from vllm_gaudi.plugin.quantization.load_targets import (
    add_fillable_load_target,
    add_load_target,
    filled_with,
    remove_load_targets,
    tensor_names,
)
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span, refuse_cut_blocks

_ADVICE = "Pass --enable-expert-parallel, which keeps experts whole, or lower --tensor-parallel-size."


class QuantizedExperts(FusedMoEMethodBase):
    def __init__(self, moe_config: FusedMoEConfig, layout: Format, packing: Packing, dummy: bool) -> None:
        super().__init__(moe_config)
        if moe_config.has_bias:
            raise unsupported("quantized experts with biases, other than in MXFP4,")
        self.layout = layout
        is_fused = moe_config.activation.value in FUSED_ACTIVATIONS
        self.packing = packing if is_fused else replace(packing, fp8_kernel=False, block_kernel=None)
        self.dummy = dummy
        self.gate_up: dict[int, IncomingMatrix] = {}  # by global id
        self.down: dict[int, IncomingMatrix] = {}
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
        for share in (inward, outward):
            refuse_cut_blocks(layer.layer_name, self.layout, share, _ADVICE)

        first = first_expert(layer)
        for expert in range(first, first + num_experts):
            name = f"{layer.layer_name}.{expert}"
            gate = Projection(f"{name}.{layer.ckpt_gate_proj_name}", inward)
            up = Projection(f"{name}.{layer.ckpt_up_proj_name}", inward)
            down = Projection(f"{name}.{layer.ckpt_down_proj_name}", outward)
            self.gate_up[expert] = IncomingMatrix(self.layout, [gate, up], self.packing)
            self.down[expert] = IncomingMatrix(self.layout, [down], self.packing)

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
        if expert_id not in self.down:
            return False
        matrices = self.down if shard_id == "w2" else self.gate_up
        tensors = (
            zip(matrices, loaded_weight, strict=True) if loaded_weight.dim() == 3 else [(expert_id, loaded_weight)]
        )
        for expert, tensor in tensors:
            matrices[expert].add(int(shard_id == "w3"), name, tensor)
        return True

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.dummy:
            self.greatest_input_scale = 1.0
            for incoming in (*self.gate_up.values(), *self.down.values()):
                incoming.make_up()
        else:
            self._receive_filled(layer)
        remove_load_targets(layer, self._load_targets())

    def _receive_filled(self, layer: nn.Module) -> None:
        for target, name in self._load_targets().items():
            if (value := filled_with(layer, target)) is not None:
                shards = ("w1", "w3") if target.startswith("w13") else ("w2",)
                for expert, shard in product(self.down, shards):
                    self._receive(name, None, value, target, shard, expert)

    def take(self, layer: RoutedExperts) -> Experts | WidenedExperts | BlockExperts | Fp8Experts:
        gate_up: list[Any] = [incoming.take() for incoming in self.gate_up.values()]
        down: list[Any] = [incoming.take() for incoming in self.down.values()]
        others = (layer.activation.value, first_expert(layer), layer.apply_router_weight_on_input)
        forms = set(map(type, gate_up + down))
        if forms == {Tensor}:
            return Experts(gate_up, down, *others)
        if forms == {BlockMatrix}:
            return BlockExperts(gate_up, down, *others)
        if Fp8Matrix not in forms:
            return WidenedExperts(gate_up, down, *others)
        if forms != {Fp8Matrix}:
            raise StartupError(f"Only some experts of {layer.layer_name} are in FP8. Set VLLM_GAUDI_FUSED_FP8_MOE=0.")
        if self.layout.input_scale:
            greatest = torch.tensor(self.greatest_input_scale * self.packing.stretch, dtype=torch.float32)
            gate_up[0] = replace(gate_up[0], input_scale=greatest.to(self.packing.device))
        return Fp8Experts(gate_up, down, *others)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""


def first_expert(layer: RoutedExperts) -> int:
    """Gives the global id of this rank's first expert."""
    return 0 if layer.expert_map is None else layer.expert_map.tolist().index(0)
