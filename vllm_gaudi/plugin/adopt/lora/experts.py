"""Gives a model's routed experts their low-rank terms."""

from torch import nn

from vllm_gaudi.features.lora.adapter import depth_of
from vllm_gaudi.features.lora.experts import AdaptedExperts, ExpertsShape
from vllm_gaudi.model.experts import HeldExperts
from vllm_gaudi.ops.mxfp4 import GROUP
from vllm_gaudi.plugin.adopt.lora.room import Room
from vllm_gaudi.plugin.adopt.moe import GaudiMoERunner
from vllm_gaudi.plugin.quantization.experts import first_expert
from vllm_gaudi.plugin.quantization.mxfp4 import Mxfp4ExpertsMethod
from vllm_gaudi.step.buckets import cdiv
from vllm_gaudi.weights.share import Span


def adapt_experts(model: nn.Module, room: Room, rank: int) -> dict[int, AdaptedExperts]:
    """Gives them by the depth of their layer."""
    adapted = {}
    room.targets.expert_rank = rank
    for name, layer in model.named_modules():
        if isinstance(layer, GaudiMoERunner) and room.is_wanted(name, "experts"):
            shape = room.targets.experts[depth_of(name)] = _shape_of(layer)
            held = HeldExperts(layer.experts, layer.stacked)
            space = room.space._replace(rank=rank)
            layer.detour = adapted[depth_of(name)] = AdaptedExperts(held, shape, space, room.most_tokens, room.compiler)
    return adapted


def _shape_of(runner: GaudiMoERunner) -> ExpertsShape:
    layer = runner.routed_experts
    config = runner.moe_config
    each = config.intermediate_size_per_partition
    whole = each * config.tp_size
    if isinstance(layer.quant_method, Mxfp4ExpertsMethod):  # where ranks get whole groups, and the last what is left
        each = cdiv(each, GROUP) * GROUP
    start = config.tp_rank * each
    return ExpertsShape(
        experts=Span(first_expert(layer), config.num_local_experts, config.num_experts),
        hidden=config.hidden_dim,
        inner=Span(start, min(each, whole - start), whole),
        activation=layer.activation.value,
        weight_on_input=layer.apply_router_weight_on_input,
    )
