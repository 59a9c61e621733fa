"""Adopts the models that vLLM runs through transformers' own code.

In some versions a dict beside the model holds their attention layers, and each is looked up by its index and told its
scale at every call. That hides them from the runner, and would give each decoder layer a graph of its own.
"""

from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import unsupported
from vllm_gaudi.plugin.adopt.adopter import Adopter, type_name
from vllm_gaudi.plugin.adopt.rotary_tables import tabulate_rotaries
from vllm_gaudi.plugin.adopt.transformers_head import keep_what_follows_the_head
from vllm_gaudi.plugin.adopt.transformers_rotary import fuse_rotations
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.compat.settled import of_type

_TYPES = tuple(
    f"vllm.model_executor.models.transformers.Transformers{kind}ForCausalLM"
    for kind in ("", "MoE", "MultiModal", "MultiModalMoE")
)
_BASE = "vllm.model_executor.models.transformers.base.Base"


def is_transformers_code(module: nn.Module) -> bool:
    return _BASE in map(type_name, type(module).__mro__)


def adopt_transformers_parts(model: nn.Module, model_config: ModelConfig, device: Device) -> None:
    """Finds that code at any depth, since one of vLLM's own classes may hold its text model in it."""
    for part in filter(is_transformers_code, model.modules()):
        tabulate_rotaries(part, vars(part)["text_config"], model_config, device)
        if device.kernels.rotary:
            fuse_rotations(part)
        for layer in part.modules():
            if isinstance(layer, RowParallelLinear) and layer.tp_size > 1:
                layer.forward = MethodType(_reduce_flat, layer)


def _reduce_flat(layer: RowParallelLinear, x: Tensor) -> Tensor:
    """This code's tensors have a batch axis. A result viewed so before its all-reduce would cost further recipes."""
    flat = type(layer).forward(layer, x.flatten(0, -2))
    return of_type(flat, Tensor).unflatten(0, x.shape[:-1])


def _adopt(model: Any, device: Device) -> None:
    if vllm_version.keeps_attention_apart:
        keep_what_follows_the_head(model)
        _attach_attention(model)
        if hasattr(model, "get_language_model"):  # which would make a class at each call, even within a graph
            text_model = model.get_language_model()
            model.get_language_model = lambda: text_model
    _size_for_whole_heads(model)


def _attach_attention(model: Any) -> None:
    """Makes each attention layer a child of the module that calls it."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    layers = model.attention_instances
    callers = [module for module in model.modules() if hasattr(module, "is_causal") and hasattr(module, "layer_idx")]
    if [caller.layer_idx for caller in callers] != list(layers):
        raise unsupported("the attention layers of this model under --model-impl transformers")
    for caller in callers:
        layer = layers[caller.layer_idx]
        caller.vllm_attention = layer
        layer.impl.scale = getattr(caller, "scaling", None) or layer.impl.scale
    model.attention_instances = None
    ALL_ATTENTION_FUNCTIONS["vllm"] = _attend


def _size_for_whole_heads(model: Any) -> None:
    """This code expands a latent before it attends. vLLM may size the layer for the latent, or for too few heads."""
    for caller in (module for module in model.modules() if hasattr(module, "kv_b_proj")):
        for layer in (child for child in caller.children() if type(child) is Attention):
            expanded = sum(caller.kv_b_proj.output_partition_sizes)  # on this rank
            layer.num_heads = layer.num_kv_heads = expanded // (caller.qk_nope_head_dim + caller.v_head_dim)
            layer.head_size = layer.head_size_v = caller.qk_nope_head_dim + caller.qk_rope_head_dim


def _attend(
    caller: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: object
) -> tuple[Tensor, None]:
    """Each tensor is [1, heads, tokens, head_size]."""
    paged = caller.vllm_attention.paged
    if options.get("s_aux") is not None:
        raise unsupported("attention with sinks")
    if options.get("scaling") not in (None, paged.spec.rule.scale):
        raise unsupported("attention whose scale is known only when it runs")
    spec = paged.spec
    value_size = value.shape[3]
    sizes = (query.shape[1], key.shape[1], key.shape[3])
    if sizes != (spec.heads, spec.kv_heads, spec.head_size) or value_size > spec.head_size:
        raise unsupported("attention whose heads are not as the config says, in transformers' own code,")
    if value_size == spec.head_size:
        return paged(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)), None
    value = F.pad(value, (0, spec.head_size - value_size))
    output = paged(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1))
    return output.view(-1, spec.heads, spec.head_size)[..., :value_size], None


TRANSFORMERS_CODE = Adopter(_TYPES, _adopt)
