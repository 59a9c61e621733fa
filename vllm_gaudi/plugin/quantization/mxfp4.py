"""Defines MXFP4 experts as GPT-OSS has them. The model's loader cuts this rank's share, of all its experts at once."""

from functools import partial

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_gaudi.errors import StartupError
from vllm_gaudi.model.experts import HeldExperts
from vllm_gaudi.ops import Experts
from vllm_gaudi.ops.gathered_moe import StackedExperts, views_of
from vllm_gaudi.ops.moe import CLAMPED
from vllm_gaudi.ops.mxfp4 import GROUP, KERNEL_DTYPE, Mxfp4Experts, Mxfp4Matrix
from vllm_gaudi.plugin.quantization.experts import first_expert
from vllm_gaudi.plugin.quantization.load_targets import add_load_target, remove_load_targets
from vllm_gaudi.weights.packing import Packing

_MATRICES = ("w13", "w2")
_PARTS = ("weight", "weight_scale", "bias")
_NAMES = [f"{matrix}_{part}" for matrix in _MATRICES for part in _PARTS]
_NOT_A_NUMBER = 255  # as an exponent
_REPAIR = "Download or quantize the model again."


class Mxfp4ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe_config: FusedMoEConfig, packing: Packing, dummy: bool) -> None:
        super().__init__(moe_config)
        self.packing = packing
        self.dummy = dummy
        self.fused = packing.stays_packed and packing.mxfp4_kernel
        self.received: dict[str, list[Tensor]] = {}  # for each expert, on the device
        self.stacks: dict[str, Tensor] = {}  # of which those are views, if the device wants any

    def create_weights(self, layer: RoutedExperts, **sizes: object) -> None:  # type: ignore[override]
        self.layer_name = layer.layer_name
        for name in _NAMES:
            add_load_target(layer, name, partial(self._receive, name))

    def _receive(self, name: str, param: nn.Parameter | None, loaded_weight: Tensor, **others: object) -> None:
        if name.endswith("bias"):
            loaded_weight = loaded_weight.to(KERNEL_DTYPE if self.fused else self.packing.dtype)
        elif loaded_weight.dtype != torch.uint8:
            raise StartupError(f"{self.layer_name}.{name} is of {loaded_weight.dtype}, not MXFP4. {_REPAIR}")
        elif name.endswith("scale") and not (loaded_weight != _NOT_A_NUMBER).all():
            raise StartupError(f"The {name} of {self.layer_name} is not finite. {_REPAIR}")
        if not loaded_weight.numel():
            raise StartupError(
                f"A rank gets no whole group of {GROUP} of {self.layer_name}. Pass --enable-expert-parallel."
            )
        if self.packing.stacks:
            self.stacks[name] = loaded_weight.contiguous().to(self.packing.device, copy=True)
            self.received[name] = views_of(self.stacks[name])
        else:
            self.received[name] = [own.contiguous().to(self.packing.device, copy=True) for own in loaded_weight]

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        remove_load_targets(layer, _NAMES)
        if self.dummy:
            self._make_up()
        if missing := [name for name in _NAMES if name not in self.received]:
            raise StartupError(f"The checkpoint lacks {' and '.join(missing)} of {self.layer_name}. {_REPAIR}")
        for matrix in _MATRICES:
            codes, exponents, bias = (self.received[f"{matrix}_{part}"] for part in _PARTS)
            rows, groups = exponents[0].shape
            counts = {len(codes), len(exponents), len(bias), self.moe.num_local_experts}
            if len(counts) > 1 or codes[0].shape != (rows, groups * GROUP // 2) or bias[0].shape != (rows,):
                raise StartupError(f"The tensors of {self.layer_name}.{matrix} do not fit each other. {_REPAIR}")

    def _make_up(self) -> None:
        experts = self.moe.num_local_experts
        hidden = self.moe.hidden_dim
        inner = -(-self.moe.intermediate_size_per_partition // GROUP) * GROUP
        for matrix, (rows, columns) in zip(_MATRICES, ((2 * inner, hidden), (hidden, inner)), strict=True):
            for name, width, value in (("weight", columns // 2, 0x91), ("weight_scale", columns // GROUP, 115)):
                values = torch.full((experts, rows, width), value, dtype=torch.uint8, device=self.packing.host)
                self._receive(f"{matrix}_{name}", None, values)
            self._receive(f"{matrix}_bias", None, torch.zeros(experts, rows))

    def take(self, layer: RoutedExperts) -> HeldExperts:
        received = self.received
        stacks = self.stacks
        self.received = {}
        self.stacks = {}
        gate_up, down = (
            list(map(Mxfp4Matrix, received[f"{matrix}_weight"], received[f"{matrix}_weight_scale"]))
            for matrix in _MATRICES
        )
        biases = (received["w13_bias"], received["w2_bias"])
        experts = Mxfp4Experts(gate_up, down, *biases, first_expert(layer), self.fused)
        if not stacks:
            return HeldExperts(experts if self.packing.stays_packed else experts.widened(self.packing.dtype))
        others = (CLAMPED, experts.first, False, len(down), stacks["w13_bias"], stacks["w2_bias"])
        if self.packing.stays_packed:
            packed = [Mxfp4Matrix(stacks[f"{matrix}_weight"], stacks[f"{matrix}_weight_scale"]) for matrix in _MATRICES]
            return HeldExperts(experts, StackedExperts(packed[0], packed[1], *others))
        wide = [torch.stack([matrix.widened(self.packing.dtype) for matrix in each]) for each in (gate_up, down)]
        listed = Experts(views_of(wide[0]), views_of(wide[1]), CLAMPED, experts.first, False, *biases)
        return HeldExperts(listed, StackedExperts(wide[0], wide[1], *others))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""
