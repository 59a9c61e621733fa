"""Routes vLLM's MoE layers to our gating and experts."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.log import logger
from vllm_gaudi.ops import Experts, Gating, Kernels, Routing, select_gating
from vllm_gaudi.ops.moe import ACTIVATIONS, CLAMPED
from vllm_gaudi.ops.mxfp4 import Mxfp4Experts
from vllm_gaudi.ops.packed_moe import BlockExperts, Fp8Experts, WidenedExperts
from vllm_gaudi.plugin.adopt.adopter import Adopter, type_name
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.quantization.experts import QuantizedExperts, first_expert
from vllm_gaudi.plugin.quantization.mxfp4 import Mxfp4ExpertsMethod

_KNOWN_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CustomRoutingRouter")


class GaudiMoERunner(MoERunner):
    """Replaces the step that looks the layer up by name. Scaling and the reduction across ranks stay vLLM's."""

    experts: Experts | WidenedExperts | BlockExperts | Fp8Experts | Mxfp4Experts
    kernels: Kernels

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer = self.routed_experts
        config = self.moe_config
        router = type(self.router).__name__
        activation = layer.activation.value
        asked = {
            f"expert routing by {router}": router not in _KNOWN_ROUTERS,
            "expert routing by hash": getattr(self.router, "_hash_indices_table", None) is not None,
            f"expert scoring by {layer.scoring_func}": layer.scoring_func not in ("softmax", "sigmoid"),
            f"the expert activation {activation}": activation not in (*ACTIVATIONS, CLAMPED),
            f"experts with biases under {activation}": config.has_bias and activation != CLAMPED,
            f"experts without biases under {activation}": not config.has_bias and activation == CLAMPED,
            "experts with their own limits on the activation": any(
                value is not None for value in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
            ),
            "shared experts fused with routed ones": self._fse_fuse_gate,
            "more expert-parallel ranks than experts": config.ep_size > config.num_experts,
        }
        refuse_any(asked)
        self.gating = _gating(
            Routing(
                experts=config.num_experts,
                redundant_experts=config.num_experts - config.num_logical_experts,
                top_k=layer.top_k,
                scoring="softmax" if layer.scoring_func == "softmax" else "sigmoid",
                renormalize=layer.renormalize,
                groups=present(layer.num_expert_group) if layer.use_grouped_topk else 1,
                top_groups=present(layer.topk_group) if layer.use_grouped_topk else 1,
                scale=layer.routed_scaling_factor,
                custom=layer.custom_routing_function,
            )
        )

    def take_weights(self, device: Device) -> None:
        """Gives each expert tensors of its own, since slices would be copied, or compiled for by offset, on a card."""
        layer = self.routed_experts
        self.kernels = device.kernels
        if layer.activation.value == CLAMPED:
            self.kernels = replace(device.kernels, moe=device.kernels.clamped_moe)
        if isinstance(layer.quant_method, QuantizedExperts | Mxfp4ExpertsMethod):
            self.experts = layer.quant_method.take(layer)
            return
        gate_up = _split(layer, "w13_weight")
        down = _split(layer, "w2_weight")
        biases = (_split(layer, "w13_bias"), _split(layer, "w2_bias")) if self.moe_config.has_bias else ()
        others = (layer.activation.value, first_expert(layer), layer.apply_router_weight_on_input)
        self.experts = Experts(gate_up, down, *others, *biases)

    def _select_forward(self) -> Callable[..., object]:
        return self._run_experts

    def _encode_layer_name(self) -> str:
        return ""

    def _run_experts(
        self, x: Tensor, logits: Tensor, shared_input: Tensor | None, *unused: object
    ) -> Tensor | tuple[Tensor, Tensor]:
        if self.gate is not None:
            logits, _ = self.gate(x)
        weights, ids = self.gating(x, logits, self.routed_experts.e_score_correction_bias)
        routed = self.run_routed(x, weights, ids)
        return routed if self._shared_experts is None else (self._shared_experts._layer(shared_input), routed)

    def run_routed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return self.experts.run(x, weights, ids, self.kernels)


def compile_kernels_without_eager_form(model: nn.Module, compiler: Compiler) -> None:
    """Compiles those kernels alone, for a model that otherwise runs eagerly."""
    for layer in model.modules():
        if isinstance(layer, GaudiMoERunner) and isinstance(layer.experts, Mxfp4Experts) and layer.experts.fused:
            layer.run_routed = compiler.compile(layer.run_routed)


@functools.cache  # like layers share one object, and the choice is logged once
def _gating(routing: Routing) -> Gating:
    gating = select_gating(routing)
    logger.info("MoE gating: %s, top %d of %d experts.", gating.kernel, routing.top_k, routing.logical_experts)
    return gating


def _split(layer: nn.Module, name: str) -> list[Tensor]:
    stacked = layer.get_parameter(name)
    parts = [part.clone() for part in stacked.data]
    stacked.data = torch.empty(0, dtype=stacked.dtype, device=stacked.device)
    return parts


def register_moe() -> None:
    """It must be called before the model is built."""
    if op_registry_oot.get("MoERunner") is not GaudiMoERunner:
        MoERunner.register_oot(GaudiMoERunner)


EXPERTS = Adopter((type_name(GaudiMoERunner),), GaudiMoERunner.take_weights)
