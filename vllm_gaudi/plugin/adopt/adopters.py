"""Lists the adopters, in the order in which they run."""

import contextlib
import math
import traceback
from collections.abc import Iterable, Iterator

from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner_interface import MoERunnerInterface

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.model.layer_inputs import has_other_layer_inputs
from vllm_gaudi.ops.bounds import BOUND
from vllm_gaudi.plugin.adopt.adopter import type_name
from vllm_gaudi.plugin.adopt.attention import ATTENTION
from vllm_gaudi.plugin.adopt.complex_rotary import COMPLEX_ROTARIES
from vllm_gaudi.plugin.adopt.cross_attention import CROSS_ATTENTION
from vllm_gaudi.plugin.adopt.latent import LATENT
from vllm_gaudi.plugin.adopt.moe import EXPERTS
from vllm_gaudi.plugin.adopt.norm_and_rotary import (
    GEMMA_NORM,
    GROUPED_NORM,
    LONG_ROTARY,
    MULTI_AXIS_ROTARY,
    PLAIN_NORM,
    ROTARY,
)
from vllm_gaudi.plugin.adopt.padding_positions import PADDING_POSITIONS
from vllm_gaudi.plugin.adopt.state import DELTA_NET, MAMBA2, SHORT_CONVOLUTION
from vllm_gaudi.plugin.adopt.tower_attention import TOWER_ATTENTION
from vllm_gaudi.plugin.adopt.tower_rotary import TOWER_ROTARY
from vllm_gaudi.plugin.adopt.transformers_backend import TRANSFORMERS_CODE
from vllm_gaudi.plugin.platform.images import COMPLEX_TOWER

ADOPTERS = (
    TRANSFORMERS_CODE,  # first, since it brings layers into the model for ATTENTION to find
    PLAIN_NORM,
    GEMMA_NORM,
    GROUPED_NORM,
    ROTARY,
    LONG_ROTARY,
    MULTI_AXIS_ROTARY,
    EXPERTS,
    ATTENTION,
    *CROSS_ATTENTION,
    LATENT,
    TOWER_ATTENTION,
    TOWER_ROTARY,
    *COMPLEX_ROTARIES,
    PADDING_POSITIONS,
    MAMBA2,
    DELTA_NET,
    SHORT_CONVOLUTION,
)

# Any other layer that nobody claims runs as vLLM's plain torch. These cannot. vLLM's state layers are of the first.
_MUST_BE_CLAIMED = (AttentionLayerBase, MoERunnerInterface)
_FOR_GPUS = (  # plain modules that call a GPU's kernels
    "vllm.model_executor.models.bert_with_rope.NomicMoE",
    "vllm.model_executor.models.k2_horizon.K2HorizonMoVAAttention",
)
_NO_COMPLEX_NUMBERS = "Complex datatype is not supported"  # in the bridge's words


def refuse_unknown_layers(model: nn.Module) -> None:
    """Refuses, before any weight is read, each layer that `adopt_model` would refuse for its type."""
    refuse_any(
        {
            **_unknown(model.modules()),
            **{
                f"{type(layer).__name__} layers": True
                for layer in model.modules()
                if type_name(type(layer)) in _FOR_GPUS
            },
            "value heads of another size than key heads": any(
                isinstance(layer, Attention) and layer.head_size_v != layer.head_size for layer in model.modules()
            ),
            "per-layer inputs of this model's kind": has_other_layer_inputs(model),
            "state layers with a time_step_limit": _limits_time_steps(getattr(model, "config", None)),
        }
    )


def _limits_time_steps(config: object) -> bool:
    """vLLM's layers never read it."""
    low, high = map(float, getattr(config, "time_step_limit", None) or (0, math.inf))
    return low > 0 or high < BOUND  # JSON has no infinity, so some configs write a huge number


@contextlib.contextmanager
def refusing_unbuildable_layers() -> Iterator[None]:
    """Some layers that we would refuse already fail while they are built, as they look for a GPU."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        built = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__"]
        is_complex = _NO_COMPLEX_NUMBERS in str(error)
        refuse_any({**_unknown(built), COMPLEX_TOWER: is_complex})
        raise


def _unknown(layers: Iterable[object]) -> dict[str, bool]:
    known = {name for adopter in ADOPTERS for name in adopter.types}
    return _by_name(layer for layer in layers if type_name(type(layer)) not in known)


def _by_name(unclaimed: Iterable[object]) -> dict[str, bool]:
    return {f"{type(layer).__name__} layers": True for layer in unclaimed if isinstance(layer, _MUST_BE_CLAIMED)}


def adopt_model(model: nn.Module, registered_layers: Iterable[object], device: Device) -> None:
    """`registered_layers` are those that vLLM knows by name. A model may hold some outside its modules."""
    claimed = set()
    for adopter in ADOPTERS:
        for layer in list(model.modules()):
            if type_name(type(layer)) in adopter.types:
                adopter.adopt(layer, device)
                claimed.add(id(layer))
    refuse_any(_by_name(layer for layer in (*model.modules(), *registered_layers) if id(layer) not in claimed))
