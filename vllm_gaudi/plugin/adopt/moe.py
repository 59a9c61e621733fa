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
from vllm_gaudi.device.card import Card
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.log import logger
from vllm_gaudi.model.experts import Detour, ExpertsOp, HeldExperts, LayerExperts, ListedExperts
from vllm_gaudi.ops import Experts, Gating, Kernels, Routing, select_gating
from vllm_gaudi.ops.gathered_moe import StackedExperts, views_of
from vllm_gaudi.ops.moe import CLAMPED, FUSED_CALLS, KNOWN_ACTIVATIONS
from vllm_gaudi.ops.mxfp4 import Mxfp4Experts
from vllm_gaudi.ops.packed_moe import Fp8Experts, Int4Experts, PlainMxfp4Experts, WidenedExperts
from vllm_gaudi.plugin.adopt.adopter import Adopter, type_name
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.quantization.experts import QuantizedExperts, first_expert
from vllm_gaudi.plugin.quantization.mxfp4 import Mxfp4ExpertsMethod
from vllm_gaudi.step.buckets import Buckets

_KNOWN_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CustomRoutingRouter")
_GATHERED_BYTES_PER_HELD = 4 << 20  # a card copies so many in the time that the fused kernel takes for an idle expert


class GaudiMoERunner(MoERunner):
    """Replaces the step that looks the layer up by name. Scaling and the reduction across ranks stay vLLM's."""

    experts: ListedExperts
    stacked: StackedExperts | None
    kernels: Kernels
    apart: LayerExperts | None = None  # on a card, with a detour, or where replicas share the experts
    detour: Detour | None = None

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
            f"the expert activation {activation}": activation not in KNOWN_ACTIVATIONS,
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
        layer = self.routed_experts
        self.kernels = device.kernels
        if layer.activation.value == CLAMPED:
            self.kernels = replace(device.kernels, moe=device.kernels.clamped_moe)
        if isinstance(layer.quant_method, QuantizedExperts | Mxfp4ExpertsMethod):
            self.experts, self.stacked = layer.quant_method.take(layer)
            return
        names = ("w13_weight", "w2_weight", *(("w13_bias", "w2_bias") if self.moe_config.has_bias else ()))
        others = (layer.activation.value, first_expert(layer), layer.apply_router_weight_on_input)
        self.stacked = None
        if device.kernels.gathered_experts:
            stacks = [_take(layer, name) for name in names]
            self.stacked = StackedExperts(stacks[0], stacks[1], *others, len(stacks[0]), *stacks[2:])
            gate_up, down, *biases = map(views_of, stacks)
        else:
            gate_up, down, *biases = ([part.clone() for part in _take(layer, name)] for name in names)
        self.experts = Experts(gate_up, down, *others, *biases)

    def most_gathered(self) -> int:
        """Gives the most tokens for which gathering their experts is quicker than the other way."""
        stacked = self.stacked
        if stacked is None or (isinstance(self.experts, Fp8Experts) and not self.kernels.fp8_gemm):
            return 0
        is_mxfp4 = isinstance(self.experts, Mxfp4Experts | PlainMxfp4Experts)
        widens_all = isinstance(self.experts, WidenedExperts) or (is_mxfp4 and not self.lacks_eager_form)
        has_kernel = self.kernels.moe and stacked.activation in FUSED_CALLS
        if widens_all or not (has_kernel or is_mxfp4):
            choices = stacked.count // 2
        elif is_mxfp4:  # its kernel is slow for each expert that is chosen
            choices = stacked.count // 4
        else:
            choices = min(stacked.count // 4, stacked.count * _GATHERED_BYTES_PER_HELD // stacked.expert_bytes)
        return choices // self.gating.routing.top_k

    @property
    def lacks_eager_form(self) -> bool:
        if isinstance(self.experts, Mxfp4Experts):
            return self.experts.fused
        return isinstance(self.experts, Int4Experts | PlainMxfp4Experts)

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
        shared = None if self._shared_experts is None else self._shared_experts._layer(shared_input)
        routed = self.apart(x, weights, ids) if self.apart else self.experts.run(x, weights, ids, self.kernels)
        return routed if shared is None else (shared, routed)


def moe_layers(model: nn.Module) -> list[GaudiMoERunner]:
    return [layer for layer in model.modules() if isinstance(layer, GaudiMoERunner)]


def launch_experts_apart(model: nn.Module, buckets: Buckets, compiler: Compiler) -> None:
    """A kernel without an eager form is compiled even if the model is not."""
    for_those = compiler if compiler.device.type != Card.type or compiler.enabled else Compiler(compiler.device)
    apart = []
    for layer in moe_layers(model):
        if isinstance(compiler.device, Card) or layer.detour or layer.moe_config.dp_size > 1:
            held = HeldExperts(layer.experts, layer.stacked)
            own = for_those if layer.lacks_eager_form else compiler
            layer.apart = LayerExperts(held, layer.kernels, layer.gating.routing.experts, layer.most_gathered(), own)
            layer.apart.detour = layer.detour
            apart.append(layer.apart)
    if apart:
        ExpertsOp(apart, buckets, compiler)


@functools.cache  # like layers share one object, and the choice is logged once
def _gating(routing: Routing) -> Gating:
    gating = select_gating(routing)
    logger.info("MoE gating: %s, top %d of %d experts.", gating.kernel, routing.top_k, routing.logical_experts)
    return gating


def _take(layer: nn.Module, name: str) -> Tensor:
    parameter = layer.get_parameter(name)
    stack = parameter.data
    parameter.data = torch.empty(0, dtype=stack.dtype, device=stack.device)
    return stack


def register_moe() -> None:
    """It must be called before the model is built."""
    if op_registry_oot.get("MoERunner") is not GaudiMoERunner:
        MoERunner.register_oot(GaudiMoERunner)


EXPERTS = Adopter((type_name(GaudiMoERunner),), GaudiMoERunner.take_weights)
