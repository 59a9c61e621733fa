"""Widens a quantized checkpoint for the reference. transformers would need other libraries for that."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from vllm_gaudi.cli.check.on_disk import OnDisk
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.quantization.served import Served
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span

Tensors = dict[str, Tensor]


def dequantized(checkpoint: Tensors, quant_config: Served) -> tuple[Tensors, bool]:
    """Gives the weights, and whether the checkpoint means any activations to be rounded to FP8."""
    by_layer: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in checkpoint.items():
        layer, _, own_name = name.rpartition(".")
        by_layer[layer][own_name] = tensor

    weights = {}
    fp8_inputs = False
    linear = nn.Linear(1, 1, device="meta")
    for layer, tensors in by_layer.items():
        if layout := quant_config.format_of(linear, layer):
            widened = _widened_layer(layer, layout, tensors)
            fp8_inputs |= bool(widened) and layout.fp8_inputs
            tensors = widened or tensors
        for name in _before("_blocks", tensors):
            tensors[name] = _widened_mxfp4(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
        weights.update({f"{layer}.{name}": tensor for name, tensor in tensors.items()})
    for name, weight in weights.items():
        if weight.dtype == FP8:  # transformers would take the codes for weights, and the device would get the blame
            raise ValueError(f"The reference finds no scales that it can apply to {name}")
    return weights, fp8_inputs


def _read(tensor: Tensor) -> Tensor:
    return of_type(tensor, OnDisk).read()


def _before(suffix: str, tensors: Tensors) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _widened_layer(layer: str, layout: Format, tensors: Tensors) -> Tensors:
    """Gives the layer's widened tensors, or none if it has no scales."""
    scales = layout.scales
    if scales is None:
        return {}
    if scales.name in tensors:
        biases = {name: tensor for name, tensor in tensors.items() if name == "bias"}
        return {"weight": _widened(layer, layout, tensors), **biases}
    if scales.rows != scales.columns:  # experts that are named as below may be stored transposed
        return {}
    suffix = scales.name.removeprefix("weight")
    return {
        name: _widened(f"{layer}.{name}", layout, {"weight": tensors[name], scales.name: tensors[name + suffix]})
        for name in _before(suffix, tensors)
        if name in tensors
    }


def _widened(name: str, layout: Format, tensors: Tensors) -> Tensor:
    stored = layout.codes
    codes = tensors[stored.name]
    if codes.dim() == 3:
        experts = zip(*(tensors[each.name].unbind() for each in layout.needed), strict=True)
        names = [each.name for each in layout.needed]
        return torch.stack([_widened(name, layout, dict(zip(names, expert, strict=True))) for expert in experts])
    if stored.transposed:
        codes = codes.T
    rows = codes.shape[0] * (stored.rows or 1)
    columns = codes.shape[1] * (stored.columns or 1)
    whole = Share(Span(0, rows, rows), Span(0, columns, columns))

    def read() -> Tensor:
        incoming = IncomingMatrix(layout, [Projection(name, whole)], Packing("cpu", torch.float32))
        for own_name, tensor in tensors.items():
            incoming.add(0, own_name, _read(tensor))
        return of_type(incoming.take(), Tensor)

    return OnDisk(torch.empty(rows, columns, dtype=torch.float32, device="meta"), read)


def _widened_mxfp4(blocks: Tensor, scales: Tensor) -> OnDisk:
    experts, outputs, groups, pairs = blocks.shape
    like = torch.empty(experts, groups * pairs * 2, outputs, dtype=torch.float32, device="meta")
    return OnDisk(like, lambda: convert_moe_packed_tensors(_read(blocks), _read(scales), dtype=torch.float32))
