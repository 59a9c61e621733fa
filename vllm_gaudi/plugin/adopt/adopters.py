"""The one list of adopters, in the order in which they run."""

from collections.abc import Iterable

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner_interface import MoERunnerInterface

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.adopt.adopter import type_name
from vllm_gaudi.plugin.adopt.attention import ATTENTION
from vllm_gaudi.plugin.adopt.latent import LATENT
from vllm_gaudi.plugin.adopt.moe import EXPERTS
from vllm_gaudi.plugin.adopt.norm_and_rotary import GEMMA_NORM, PLAIN_NORM, ROTARY
from vllm_gaudi.plugin.adopt.transformers_backend import ATTENTION_KEPT_APART

ADOPTERS = (
    ATTENTION_KEPT_APART,  # first, since it brings layers into the model for ATTENTION to find
    PLAIN_NORM,
    GEMMA_NORM,
    ROTARY,
    EXPERTS,
    ATTENTION,
    LATENT,
)

# Any other layer that nobody claims runs as vLLM's plain torch. These cannot. vLLM's state layers are of the first.
_MUST_BE_CLAIMED = (AttentionLayerBase, MoERunnerInterface)


def adopt_model(model: nn.Module, registered_layers: Iterable[object], device: Device) -> None:
    """`registered_layers` are those that vLLM knows by name. A model may hold some outside its modules."""
    claimed = set()
    for adopter in ADOPTERS:
        for layer in list(model.modules()):
            if type_name(type(layer)) in adopter.types:
                adopter.adopt(layer, device)
                claimed.add(id(layer))
    layers = (*model.modules(), *registered_layers)
    unclaimed = [layer for layer in layers if isinstance(layer, _MUST_BE_CLAIMED) and id(layer) not in claimed]
    refuse_any({f"{type(layer).__name__} layers": True for layer in unclaimed})
