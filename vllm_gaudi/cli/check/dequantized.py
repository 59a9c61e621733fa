"""Builds transformers' model from a quantized checkpoint. It would need each format's own library to read one."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from vllm.model_executor.model_loader import get_model_loader

from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span


def load_dequantized(config: Any) -> tuple[Any, bool]:
    """The model, and whether the checkpoint means any activations to be rounded to FP8."""
    model = config.model_config
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in get_model_loader(config.load_config).get_all_weights(model, nn.Module()):
        layer, _, own_name = name.rpartition(".")
        by_layer[layer][own_name] = tensor

    weights = {}
    fp8_inputs = False
    linear = nn.Linear(1, 1, device="meta")
    for layer, tensors in by_layer.items():
        layout = config.quant_config.format_of(linear, layer)
        if layout and layout.scales and layout.scales.name in tensors:
            fp8_inputs |= layout.fp8_inputs
            biases = {name: tensor for name, tensor in tensors.items() if name == "bias"}
            tensors = {"weight": _widened(layer, layout, tensors), **biases}
        weights.update({f"{layer}.{name}": tensor for name, tensor in tensors.items()})

    plain = AutoConfig.from_pretrained(model.model, revision=model.revision, trust_remote_code=False)
    vars(plain).pop("quantization_config", None)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(plain)]
    return model_class.from_pretrained(None, config=plain, state_dict=weights, dtype=torch.float32), fp8_inputs


def _widened(name: str, layout: Format, tensors: dict[str, Tensor]) -> Any:
    stored = layout.codes
    codes = tensors[stored.name].T if stored.transposed else tensors[stored.name]
    rows = codes.shape[0] * (stored.rows or 1)
    columns = codes.shape[1] * (stored.columns or 1)
    whole = Share(Span(0, rows, rows), Span(0, columns, columns))
    incoming = IncomingMatrix(layout, [Projection(name, whole)], Packing("cpu", torch.float32))
    for own_name, tensor in tensors.items():
        incoming.add(0, own_name, tensor)
    return incoming.take()
