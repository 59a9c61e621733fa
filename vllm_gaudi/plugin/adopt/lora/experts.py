"""Gives a model's routed experts their low-rank terms."""

from torch import nn

from vllm_gaudi.features.lora.experts import AdaptedExperts, ExpertsShape
from vllm_gaudi.log import logger
from vllm_gaudi.model.experts import HeldExperts
from vllm_gaudi.ops.mxfp4 import GROUP
from vllm_gaudi.plugin.adopt.lora.room import Room
from vllm_gaudi.plugin.adopt.moe import GaudiMoERunner
from vllm_gaudi.plugin.quantization.experts import first_expert
from vllm_gaudi.plugin.quantization.mxfp4 import Mxfp4ExpertsMethod
from vllm_gaudi.step.buckets import cdiv
from vllm_gaudi.weights.share import Span

_DEFAULT_SHARE = 16  # unless they are asked for, their slots may take this fraction of the device's memory


def adapt_experts(model: nn.Module, room: Room, rank: int, asked: bool | None) -> dict[str, AdaptedExperts]:
    """Gives them by their decoder layer."""
    space = room.space._replace(rank=rank)
    layers = {
        room.targets.layer_of(name): layer
        for name, layer in model.named_modules()
        if isinstance(layer, GaudiMoERunner) and room.is_wanted(name, "experts")
    }
    shapes = {name: _shape_of(layer) for name, layer in layers.items()}
    needed = sum(shape.bytes_in(space) for shape in shapes.values())
    if asked is None and needed > room.compiler.device.memory()[1] // _DEFAULT_SHARE:
        logger.info(
            "Adapters on experts would take %.1f GiB, so they need VLLM_GAUDI_EXPERT_ADAPTERS=1.", needed / 2**30
        )
        return {}
    if asked is False:
        return {}
    room.targets.experts = shapes
    room.targets.expert_rank = rank
    adapted = {}
    for name, layer in layers.items():
        held = HeldExperts(layer.experts, layer.stacked)
        layer.detour = adapted[name] = AdaptedExperts(held, shapes[name], space, room.most_tokens, room.compiler)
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
