"""Models that vLLM runs through transformers' own code, in the versions that keep their attention layers apart.

There, a dict beside the model holds those layers, and each is looked up by its index and told its scale at every call.
That hides them from the runner, and would give each decoder layer a graph of its own.
"""

from typing import Any

from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import unsupported
from vllm_gaudi.plugin.adopt.adopter import Adopter
from vllm_gaudi.plugin.compat import installed


def _attach_attention(model: Any, device: Device) -> None:
    """Make each attention layer a child of the module that calls it."""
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


def _attend(
    caller: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Each tensor is [1, heads, tokens, head_size]."""
    paged = caller.vllm_attention.paged
    if options.get("s_aux") is not None:
        raise unsupported("attention with sinks")
    if options.get("scaling") not in (None, paged.spec.rule.scale):
        raise unsupported("attention whose scale is known only when it runs")
    return paged(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)), None


ATTENTION_KEPT_APART = Adopter(installed.types_with_attention_apart, _attach_attention)
