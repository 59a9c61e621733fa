"""Runs each kernel for quantized weights, and the FP8 cache, compiled on the device against float32 on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_gaudi import ops
from vllm_gaudi.cli.check.results import Result, compared, failure
from vllm_gaudi.cli.check.switches import skipped, way_around
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops.fp8 import FP8, FP8_MAX, Fp8BlockMatrix, Fp8Matrix
from vllm_gaudi.ops.gathered_moe import StackedExperts
from vllm_gaudi.ops.mxfp4 import GROUP, Mxfp4Experts, Mxfp4Matrix
from vllm_gaudi.ops.packed import ScaledMatrix, tensors_of, with_each_tensor
from vllm_gaudi.ops.packed_moe import BlockExperts, Fp8Experts, Int4Experts, PlainMxfp4Experts
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.decode import round_to_fp8
from vllm_gaudi.weights.packing import Packing

Pairs = Iterator[tuple[Tensor, Tensor]]  # the device's result, and the right one
TOLERANCE = 0.12  # of each token's largest value. Experts round their inner activations to FP8, by up to 0.06.
_STATIC_PEAK = FP8_MAX / 128
_BLOCK = 128
_BLOCKS = formats.fp8((_BLOCK, _BLOCK), "dynamic")


def _packing(device: Device) -> Packing:
    return Packing(device.type, torch.bfloat16, True, device.fp8_limit, fp8_kernel=True, int4_kernel=True)


def _on_device(device: Device, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    inputs = tuple((x.bfloat16() if x.is_floating_point() else x).to(device.type) for x in inputs)
    return Compiler(device).compile(function)(*inputs).cpu().float()


def _tokens(device: Device, static: bool) -> tuple[Tensor, Tensor]:
    """Gives the inputs, and what they should count as.

    One token is loud: it must saturate, or leave the others alone.
    """
    x = torch.randn(64, 256).clamp(-_STATIC_PEAK, _STATIC_PEAK).to(FP8).float()
    x[:, 0] = _STATIC_PEAK  # so that each token's own scale is a power of two, and rounds nothing
    x[0] *= 4096
    room = 1 if device.fp8_limit == FP8_MAX else 240 / device.fp8_limit  # Gaudi 2 ends a little past our limit
    saturation = _STATIC_PEAK * room
    return x, x.clamp(-saturation, saturation) if static else x


def _fp8_weight(device: Device, rows: int, columns: int, input_peak: float | None) -> tuple[Fp8Matrix, Tensor]:
    matrix = round_to_fp8(torch.randn(rows, columns) * torch.rand(rows, 1).add(0.1) / 10)
    input_scale = None if input_peak is None else torch.tensor(input_peak / FP8_MAX)
    packed = _packing(device)(formats.FP8_AT_LOAD, matrix, input_scale)
    assert isinstance(packed, Fp8Matrix)
    return packed, matrix.widened(torch.float32)


def _fp8_gemm(device: Device) -> Pairs:
    for static in (False, True):
        x, meant = _tokens(device, static)
        packed, weight = _fp8_weight(device, 128, 256, _STATIC_PEAK if static else None)
        yield _on_device(device, packed.linear, x), meant @ weight.T


def _fp8_moe(device: Device) -> Pairs:
    weights, ids = torch.randn(64, 6).softmax(-1).topk(3)  # so each token has one of the four experts here
    for static in (False, True):
        x, meant = _tokens(device, static)
        gate_up = [_fp8_weight(device, 256, 256, _STATIC_PEAK if static else None) for _ in range(4)]
        down = [_fp8_weight(device, 256, 128, 256.0 if static else None) for _ in range(4)]
        packed = Fp8Experts([pair[0] for pair in gate_up], [pair[0] for pair in down], "silu", 2, False)
        plain = ops.Experts([pair[1] for pair in gate_up], [pair[1] for pair in down], first=2)
        actual = _on_device(device, partial(packed.run, kernels=device.kernels), x, weights, ids)
        yield actual, ops.mixture_of_experts(meant, weights, ids, plain)


def _in_blocks(rows: int, columns: int) -> ScaledMatrix:
    """Neighbouring blocks differ by up to 16 times, so a scale from the wrong one shows."""
    scales = 2 ** (4 * torch.rand(rows // _BLOCK, columns // _BLOCK)) / 8000
    codes = (100 * torch.randn(rows, columns)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return ScaledMatrix(codes, scales.repeat_interleave(_BLOCK, 0))


def _fp8_block_gemm(device: Device) -> Pairs:
    x, _ = _tokens(device, static=False)
    matrix = _in_blocks(384, 256)
    packed = replace(_packing(device), block_kernel="product")(_BLOCKS, matrix)
    assert isinstance(packed, Fp8BlockMatrix)
    yield _on_device(device, packed.linear, x), matrix.linear(x)


def _fp8_block_moe(device: Device) -> Pairs:
    weights, ids = torch.randn(64, 6).softmax(-1).topk(3)
    x = torch.randn(64, 256)
    matrices = [[_in_blocks(*shape) for _ in range(4)] for shape in ((768, 256), (256, 384))]
    packing = replace(_packing(device), block_kernel="experts")
    packed: list[list[Any]] = [[packing(_BLOCKS, matrix) for matrix in each] for each in matrices]
    experts = BlockExperts(packed[0], packed[1], "silu", 2, False)
    gate_up, down = ([matrix.widened(torch.float32) for matrix in each] for each in matrices)
    actual = _on_device(device, partial(experts.run, kernels=device.kernels), x, weights, ids)
    yield actual, ops.mixture_of_experts(x, weights, ids, ops.Experts(gate_up, down, first=2))


def _int4(device: Device) -> Pairs:
    codes, zeros = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((128, 256), (128, 4)))
    in_runs = ScaledMatrix(codes, torch.rand(128, 4), zeros)
    x = torch.randn(64, 256)
    for matrix in (in_runs, replace(in_runs, groups=(torch.randperm(256) // 64).int())):
        packed = _packing(device)(formats.awq(64), matrix)
        assert not isinstance(packed, Tensor)
        yield _on_device(device, packed.linear, x), matrix.linear(x)


def _in_four_bits(rows: int, columns: int) -> ScaledMatrix:
    codes, zeros = (torch.randint(-8, 8, (rows, count), dtype=torch.int8) for count in (columns, columns // 64))
    return ScaledMatrix(codes, torch.rand(zeros.shape) / 50, zeros)


def _int4_moe(device: Device) -> Pairs:
    weights, ids = torch.randn(64, 6).softmax(-1).topk(3)
    x = torch.randn(64, 256)
    matrices = [[_in_four_bits(256, columns) for _ in range(4)] for columns in (256, 128)]
    packing = replace(_packing(device), int4_experts=True)
    packed: list[list[Any]] = [[packing(formats.awq(64), matrix) for matrix in each] for each in matrices]
    experts = Int4Experts(packed[0], packed[1], "silu", 2, False)
    gate_up, down = ([matrix.widened(torch.float32) for matrix in each] for each in matrices)
    actual = _on_device(device, partial(experts.run, kernels=device.kernels), x, weights, ids)
    yield actual, ops.mixture_of_experts(x, weights, ids, ops.Experts(gate_up, down, first=2))


def _mxfp4_weight(rows: int, columns: int) -> Mxfp4Matrix:
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    return Mxfp4Matrix(codes, torch.randint(121, 125, (rows, columns // GROUP), dtype=torch.uint8))


def _clamped_moe(device: Device, packed: bool) -> Pairs:
    """The biases are large, so that many entries are clamped."""
    weights, ids = torch.randn(64, 6).softmax(-1).topk(3)
    x = torch.randn(64, 256).bfloat16().float()
    matrices = [[_mxfp4_weight(256, columns) for _ in range(4)] for columns in (256, 128)]
    biases = [[4 * torch.randn(256).bfloat16() for _ in range(4)] for _ in range(2)]

    def experts_on(place: str, dtype: torch.dtype) -> Mxfp4Experts:
        gate_up, down = ([Mxfp4Matrix(m.codes.to(place), m.exponents.to(place)) for m in each] for each in matrices)
        gate_up_bias, down_bias = ([bias.to(place, dtype) for bias in each] for each in biases)
        return Mxfp4Experts(gate_up, down, gate_up_bias, down_bias, first=2, fused=True)

    experts = experts_on(device.type, torch.bfloat16)
    run = experts.run if packed else experts.widened(torch.bfloat16).run
    actual = _on_device(device, partial(run, kernels=device.kernels), x, weights, ids)
    yield actual, ops.mixture_of_experts(x, weights, ids, experts_on("cpu", torch.float32).widened(torch.float32))
    if packed:
        unbiased = PlainMxfp4Experts(experts.gate_up, experts.down, "silu", 2, False)
        gate_up, down = ([matrix.widened(torch.float32) for matrix in each] for each in matrices)
        actual = _on_device(device, partial(unbiased.run, kernels=device.kernels), x, weights, ids)
        yield actual, ops.mixture_of_experts(x, weights, ids, ops.Experts(gate_up, down, first=2))


def _gathered(device: Device, weight: Callable[[int, int], tuple[Any, Tensor]]) -> Pairs:
    """`weight` makes a packed matrix, and the same in float32."""
    weights, ids = torch.randn(2, 4).softmax(-1).topk(3)
    x = _tokens(device, static=False)[0][1:3]
    matrices = [[weight(256, columns) for _ in range(4)] for columns in (256, 128)]

    def stack(packed: list[Any]) -> Any:
        alike = zip(*map(tensors_of, packed), strict=True)
        return with_each_tensor(packed[0], lambda _: torch.stack([each.cpu() for each in next(alike)]).to(device.type))

    gate_up, down = (stack([pair[0] for pair in each]) for each in matrices)
    actual = _on_device(device, StackedExperts(gate_up, down, "silu", 0, False, 4).run, x, weights, ids)
    gate_up, down = ([pair[1] for pair in each] for each in matrices)
    yield actual, ops.mixture_of_experts(x, weights, ids, ops.Experts(gate_up, down))


def _gathered_packed_experts(device: Device) -> Pairs:
    def int4(rows: int, columns: int) -> tuple[Any, Tensor]:
        matrix = _in_four_bits(rows, columns)
        packing = replace(_packing(device), int4_kernel=device.kernels.int4)
        return packing(formats.awq(64), matrix), matrix.widened(torch.float32)

    def mxfp4(rows: int, columns: int) -> tuple[Any, Tensor]:
        matrix = _mxfp4_weight(rows, columns)
        return matrix, matrix.widened(torch.float32)

    yield from _gathered(device, int4)
    yield from _gathered(device, mxfp4)
    if device.kernels.fp8_gemm:
        yield from _gathered(device, partial(_fp8_weight, device, input_peak=None))


def _fp8_cache(device: Device) -> Pairs:
    tensors = [torch.zeros(256, 2, 128, dtype=FP8, device=device.type) for _ in range(2)]
    cache = ops.KVCache.of(tensors, 128, device.fp8_limit)

    def write_and_read(keys: Tensor, slots: Tensor, block: Tensor) -> Tensor:
        cache.write(slots, keys, keys)
        return cache.gather(block, keys.dtype)[1][0]

    keys = 200 * torch.randn(128, 2, 128)
    actual = _on_device(device, write_and_read, keys, torch.arange(128, 256), torch.tensor([1]))
    yield actual, keys.clamp(-device.fp8_limit, device.fp8_limit)


_CASES: dict[str, tuple[str | None, Callable[[Device], Pairs]]] = {  # each with its name as a fused kernel
    "fp8_gemm_v2": ("fp8_gemm", _fp8_gemm),
    "FP8 mixture_of_experts": ("fp8_moe", _fp8_moe),
    "FP8 blocks": ("fp8_block_gemm", _fp8_block_gemm),
    "experts in FP8 blocks": ("fp8_block_moe", _fp8_block_moe),
    "convert_from_uint4": ("int4", _int4),
    "4-bit experts": ("int4_moe", _int4_moe),
    "experts with biases": ("clamped_moe", partial(_clamped_moe, packed=False)),
    "MXFP4 experts": ("mxfp4_moe", partial(_clamped_moe, packed=True)),
    "gathered packed experts": ("gathered_experts", _gathered_packed_experts),
    "FP8 cache": (None, _fp8_cache),
}


@torch.inference_mode()
def check_packed_kernels(device: Device) -> Iterator[Result]:
    torch.manual_seed(0)
    for name, (kernel, pairs) in _CASES.items():
        if kernel and not getattr(device.kernels, kernel):
            yield skipped(name, kernel, device)
            continue
        advice = way_around(kernel) if kernel else "Do not use --kv-cache-dtype fp8."
        try:
            errors = [(actual - right).abs().amax(-1) / right.abs().amax(-1) for actual, right in pairs(device)]
        except Exception as problem:
            yield failure(name, problem, advice)
            continue
        yield compared(name, float(torch.cat(errors).max()), TOLERANCE, advice)
