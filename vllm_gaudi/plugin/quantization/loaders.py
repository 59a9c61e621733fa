"""Refuses what a model's own loader would do to a quantized layer behind our back."""

from functools import partial

from torch import nn
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.quantization.linear import QuantizedLinear

_REORDERED = ("weight", "weight_packed", "weight_scale")  # and only if they have an entry for each output


def refuse_replaced_loaders(model: nn.Module) -> None:
    """Mamba2 cuts its input projection by a rule of its own, where it has fewer groups than there are ranks."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, QuantizedLinear) and not isinstance(layer.weight.weight_loader, partial):  # type: ignore[union-attr]
            raise StartupError(
                f"vllm_gaudi cannot split {layer.prefix} as its model does while it is quantized. "
                "Lower --tensor-parallel-size, or use 16-bit weights."
            )


def refuse_half_reordered(model: nn.Module) -> None:
    """Some loaders reorder the outputs of q and k for their rotary layer, and know few of the tensors' names.

    Only once the checkpoint has been read is it known whether q and k are quantized at all.
    """
    owners = (module for module in model.modules() if hasattr(module, "permute_qk_weight_for_rotary"))
    for layer in (layer for owner in owners for layer in owner.modules() if isinstance(layer, QKVParallelLinear)):
        method = layer.quant_method
        if not isinstance(method, QuantizedLinear) or all(each.is_plain for each in method.incoming.projections[:2]):
            continue
        by_output = (stored for stored in method.layout.needed if stored.rows)
        if missed := [stored.name for stored in by_output if stored.name not in _REORDERED or stored.rows != 1]:
            raise StartupError(
                f"vLLM reorders the outputs of {layer.prefix} for this model, but not its {' and '.join(missed)}. Use "
                "a checkpoint whose attention is unquantized, in FP8 per tensor or channel, or in symmetric W4A16."
            )
