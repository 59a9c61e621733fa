"""Quantizes one matrix as each format does, by that format's own library or else by vLLM's packers for it."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams

BLOCK = 16
GROUP = 16


class Scheme(NamedTuple):
    config: dict | None  # for config.json
    write: Callable  # from a weight: the checkpoint's tensors, and the weight that they stand for
    fp8_inputs: bool = False  # on the card


def numbers(kind, bits, strategy, **others):
    sizes = {"group": {"group_size": GROUP}, "block": {"block_structure": [BLOCK, BLOCK]}}.get(strategy, {})
    return QuantizationArgs(type=kind, num_bits=bits, strategy=strategy, **{**sizes, **others})


def rounded(weight, args):
    """The arguments of the library's `quantize`."""
    rows, columns = weight.shape
    height, width = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    tiles = F.pad(weight, (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
    if args.strategy == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()
    return {"x": weight, "scale": scales, "zero_point": zeros, "args": args}


def reordered(scheme, index_name, **config):
    """With activation order: the columns are shuffled, and an index says which group each is in.

    The library's newer versions have dropped this, so the scheme in order is shuffled afterwards.
    """

    def write(weight):
        tensors, twin = scheme.write(weight)
        columns = weight.shape[1]
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        if "qweight" in tensors:
            tensors["qweight"] = _shuffled_nibbles(tensors["qweight"].T, order).T
        else:
            tensors["weight_packed"] = _shuffled_nibbles(tensors["weight_packed"], order)
        return {**tensors, index_name: (order // GROUP).int()}, twin[:, order]

    return Scheme({**scheme.config, **config}, write)


def _shuffled_nibbles(words, order):
    return pack_to_int32(unpack_from_int32(words, 4, (len(words), len(order)))[:, order], 4)


def restated(scheme, **config):
    """The same tensors under another config."""
    return scheme._replace(config={**scheme.config, **config})


def with_exponents_as_scales(scheme):
    """Each scale is a power of two, and is stored as its exponent in one byte."""

    def write(weight):
        tensors, _ = scheme.write(weight)
        exponents = tensors["weight_scale_inv"].log2().round()
        scales = (2**exponents).repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        twin = tensors["weight"].float() * scales[: weight.shape[0], : weight.shape[1]]
        return {**tensors, "weight_scale_inv": (exponents + 127).to(torch.uint8)}, twin

    return Scheme({**scheme.config, "scale_fmt": "ue8m0", "fmt": None}, write, True)


def input_scale():
    """Well above any activation of the tiny models, and different for each matrix."""
    return (1 + torch.rand(())) * 32 / 448


def compressed(storage, weights, inputs=None, **config):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)

    def write(weight):
        found = rounded(weight, weights)
        tensors = {"weight": weight, "weight_scale": found["scale"], "weight_zero_point": found["zero_point"]}
        if inputs and not inputs.dynamic:
            tensors["input_scale"] = input_scale()[None]
        return BaseCompressor.get_value_from_registry(storage).compress(tensors, scheme), fake_quantize(**found)

    config |= {"quant_method": "compressed-tensors", "format": storage, "ignore": ["lm_head", "re:.*gate$"]}
    config["config_groups"] = {"layers": scheme.model_dump(mode="json")}
    return Scheme(config, write, bool(inputs) and inputs.type == "float")


def _fp8(config, weights, static=False, scale_name="weight_scale", reshape=lambda scales: scales):
    def write(weight):
        found = rounded(weight, weights)
        tensors = {"weight": quantize(**found, dtype=torch.float8_e4m3fn), scale_name: reshape(found["scale"])}
        return tensors | ({"input_scale": input_scale()} if static else {}), fake_quantize(**found)

    return Scheme(config, write, True)


def fp8(activations, strategy="tensor"):
    config = {"quant_method": "fp8", "activation_scheme": activations, "fmt": "e4m3"}
    weights = numbers("float", 8, strategy)
    if strategy == "block":
        return _fp8({**config, "weight_block_size": [BLOCK, BLOCK]}, weights, scale_name="weight_scale_inv")
    return _fp8(config, weights, activations == "static", reshape=torch.squeeze)


def modelopt(algorithm, weights, reshape=torch.squeeze):
    details = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    return _fp8(
        {"producer": {"name": "modelopt"}, "quantization": details}, weights, algorithm == "FP8", reshape=reshape
    )


def at_load():
    return Scheme(None, lambda weight: ({"weight": weight}, fake_quantize(**rounded(weight, FP8_CHANNEL))), True)


def _unsigned(weight, args):
    """Codes [inputs, outputs], zeros and scales [groups, outputs], and the twin."""
    found = rounded(weight, args)
    found["scale"] = found["scale"].half().float()
    middle = 2 ** (args.num_bits - 1)
    codes = quantize(**found, dtype=torch.int32) + middle
    zeros = found["zero_point"].int() + middle
    groups = (torch.arange(weight.shape[1]) // (args.group_size or weight.shape[1])).int()
    return codes.T.contiguous(), zeros.T.contiguous(), found["scale"].T.half(), groups, fake_quantize(**found)


def gptq(bits=4, sym=True, group=GROUP, version="gptq"):
    def write(weight):
        from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack, pack_cols

        grouping = {"group_size": group} if group > 0 else {}
        args = numbers("int", bits, "group" if group > 0 else "channel", symmetric=sym, **grouping)
        codes, zeros, scales, groups, twin = _unsigned(weight, args)
        zeros = (zeros - int(version == "gptq")) % 2**bits
        packed = {"qweight": gptq_pack(codes, bits, *codes.shape), "qzeros": pack_cols(zeros, bits, *zeros.shape)}
        return {**packed, "scales": scales, "g_idx": groups}, twin

    config = {"bits": bits, "group_size": group, "sym": sym, "desc_act": False, "checkpoint_format": version}
    return Scheme({"quant_method": "gptq", **config}, write)


def _write_awq(weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    codes, zeros, scales, _, twin = _unsigned(weight, numbers("int", 4, "group", symmetric=False))
    packed = {"qweight": awq_pack(codes, 4, *codes.shape), "qzeros": awq_pack(zeros, 4, *zeros.shape)}
    return {**packed, "scales": scales}, twin


FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK = (numbers("float", 8, strategy) for strategy in ("tensor", "channel", "block"))
_FP8_TOKEN = numbers("float", 8, "token", dynamic=True)
_packed = functools.partial(compressed, "pack-quantized")
_W4A16 = _packed(numbers("int", 4, "group"))


def _with_order(name):
    groups = copy.deepcopy(_W4A16.config["config_groups"])
    groups["layers"]["weights"]["actorder"] = name
    return groups


def _auto_round(packing, write, sym):
    config = {"bits": 4, "group_size": GROUP, "sym": sym, "data_type": "int", "packing_format": f"auto_round:{packing}"}

    def write_without_an_index(weight):
        tensors, twin = write(weight)
        return {name: tensor for name, tensor in tensors.items() if name != "g_idx"}, twin

    return Scheme({"quant_method": "auto-round", **config}, write_without_an_index)


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
SCHEMES = {
    "fp8-static": fp8("static"),
    "fp8-dynamic": fp8("dynamic"),
    "fp8-channel": fp8("dynamic", "channel"),
    "fp8-block": fp8("dynamic", "block"),
    "fp8-block-exponents": with_exponents_as_scales(fp8("dynamic", "block")),
    "fp8-at-load": at_load(),
    "compressed-fp8-static": compressed("float-quantized", FP8_TENSOR, FP8_TENSOR),
    "compressed-fp8-channel": compressed("float-quantized", FP8_CHANNEL, _FP8_TOKEN),
    "compressed-fp8-block": compressed("float-quantized", FP8_BLOCK, numbers("float", 8, "group", dynamic=True)),
    "compressed-fp8-weights-only": compressed("naive-quantized", FP8_CHANNEL),
    "modelopt-static": modelopt("FP8", FP8_TENSOR),
    "modelopt-channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN", FP8_CHANNEL),
    "modelopt-block": modelopt(
        "FP8_PB_WO", numbers("float", 8, "block", block_structure=[128, 128]), lambda scales: scales[:, None, :, None]
    ),
    "fbgemm": _fp8(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]},
        FP8_CHANNEL,
    ),
    "mxfp4": compressed("mxfp4-pack-quantized", numbers("float", 4, "group", group_size=32, scale_dtype=torch.uint8)),
    "auto-round-gptq": _auto_round("auto_gptq", gptq().write, sym=True),
    "auto-round-awq": _auto_round("auto_awq", _write_awq, sym=False),
    "awq": Scheme(_AWQ, _write_awq),
    "gptq": gptq(),
    "gptq-asymmetric": gptq(sym=False),
    "gptq-v2-channel": gptq(sym=False, group=-1, version="gptq_v2"),
    "gptq-reordered": reordered(gptq(), "g_idx", desc_act=True),
    "gptq-v2-by-format": restated(gptq(sym=False, version="gptq_v2"), checkpoint_format=None, format="gptq_v2"),
    "gptq-order-unstated": reordered(gptq(), "g_idx"),
    "gptq-8": gptq(bits=8, sym=False),
    "w4a16": _W4A16,
    "w4a16-asymmetric": _packed(numbers("int", 4, "group", symmetric=False)),
    "w4a16-reordered": reordered(_W4A16, "weight_g_idx", config_groups=_with_order("group")),
    "w4a16-reordered-dynamic": reordered(_W4A16, "weight_g_idx", config_groups=_with_order("dynamic")),
    "w8a16": _packed(numbers("int", 8, "channel")),
    "w8a8": compressed("int-quantized", numbers("int", 8, "channel"), numbers("int", 8, "token", dynamic=True)),
    "w8a8-static": compressed("int-quantized", numbers("int", 8, "tensor"), numbers("int", 8, "tensor")),
}
