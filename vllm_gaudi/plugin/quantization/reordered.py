"""Some of vLLM's loaders reorder the outputs of q and k for their rotary layer, and know few of the tensors' names."""

from torch import nn
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.quantization.linear import QuantizedLinear

_REORDERED = ("weight", "weight_packed", "weight_scale")  # and only if they have an entry for each output


def refuse_half_reordered(model: nn.Module) -> None:
    """Once the checkpoint has been read, which shows whether q and k are quantized at all."""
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
