"""Runs each kernel compiled on the device, against the same op in plain float32 torch on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi import ops
from vllm_gaudi.cli.check.results import Result, compared, failure
from vllm_gaudi.cli.check.switches import skipped, way_around
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops.moe import UNGATED
from vllm_gaudi.ops.noise import exponential_from_bits, exponential_noise
from vllm_gaudi.ops.partial import merge
from vllm_gaudi.ops.prefill_attention import SoftmaxMode
from vllm_gaudi.ops.sliced_attention import attend_causally, attend_to_slice

TOLERANCE = 0.03  # of the largest value; bfloat16 rounds to 0.004
_RULE = ops.AttentionRule(scale=128**-0.5)


class Case(NamedTuple):
    name: str
    kernel: str | None  # its name in the table of fused kernels, if it is one
    run: Callable[..., Tensor]  # takes `fused`, then the inputs
    inputs: tuple[Tensor, ...]


def _norm(fused: bool, x: Tensor, weight: Tensor) -> Tensor:
    return ops.rms_norm(x, weight, 1e-5, fused=fused)


def _rotary(fused: bool, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat([ops.rotary(x, cos, sin, interleaved=style, fused=fused) for style in (False, True)])


def _prefill(
    mode: SoftmaxMode, fused: bool, query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, *blocks: Tensor
) -> Tensor:
    cache = ops.KVCache(keys, values, 128)
    owners = torch.zeros_like(positions)
    block_list = ops.BlockList(*blocks)
    return ops.prefill_attention(query, positions, owners, cache, block_list, _RULE, fused=fused, softmax_mode=mode)


def _slices(
    mode: SoftmaxMode, fused: bool, query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, *blocks: Tensor
) -> Tensor:
    """The blocks are listed in order, so a key's slot is its position."""
    if not fused:
        return _prefill(mode, False, query, positions, keys, values, *blocks)
    own_keys = keys.index_select(0, positions)
    own_values = values.index_select(0, positions)
    diagonal = attend_causally(query, own_keys, own_values, _RULE.scale, mode)
    cache = ops.KVCache(keys, values, 128)
    earlier = attend_to_slice(query, cache, ops.BlockList(*blocks), positions[:1], _RULE.scale, mode)
    return merge(diagonal, earlier).output


def _decode(fused: bool, query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, *blocks: Tensor) -> Tensor:
    return ops.paged_attention(query, positions, ops.KVCache(keys, values, 128), ops.BlockList(*blocks), _RULE)


def _experts(fused: bool, x: Tensor, weights: Tensor, ids: Tensor, *matrices: Tensor) -> Tensor:
    experts = ops.Experts(list(matrices[:12]), list(matrices[12:]), first=4)  # as on one of several ranks
    return ops.mixture_of_experts(x, weights, ids, experts, fused=fused)


def _ungated_experts(fused: bool, x: Tensor, weights: Tensor, ids: Tensor, *matrices: Tensor) -> Tensor:
    experts = ops.Experts(list(matrices[:6]), list(matrices[6:]), UNGATED, first=4)
    return ops.mixture_of_experts(x, weights, ids, experts, fused=fused)


def _noise(fused: bool, keys: Tensor, positions: Tensor, extreme_bits: Tensor) -> Tensor:
    """Gives the noise as logarithms, since it is the tiny values that decide whether an unlikely token wins."""
    usual = exponential_noise(keys, positions, 4096)
    return torch.cat((usual.flatten(), exponential_from_bits(extreme_bits))).log()


def _cases(mode: SoftmaxMode) -> list[Case]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).bfloat16().float()

    angles = normal(64, 64)
    cache = (normal(1280, 2, 128), normal(1280, 2, 128))
    one_table = ops.BlockList.join([[3, 1]], 128, pad_to=3)
    two_tables = ops.BlockList.join([[3, 1], [2]], 128, pad_to=4)
    whole_cache = ops.BlockList.join([range(10)], 128)
    tile = (normal(64, 8, 128), torch.arange(150, 214), *cache, *one_table)
    long_run = (normal(1024, 4, 128), torch.arange(200, 1224), *cache, *whole_cache)
    weights, ids = normal(64, 16).softmax(-1).topk(2)
    matrices = [normal(*shape, scale=0.1) for shape in ((256, 256), (256, 128)) for _ in range(12)]
    keys = torch.randint(-(2**31), 2**31, (4, 2), generator=generator).int()
    extreme_bits = torch.tensor([0, *(1 << power for power in range(31)), 2**31 - 1]).int()
    return [
        Case("FusedRMSNorm", "rms_norm", _norm, (normal(64, 512), normal(512))),
        Case("fused rotary", "rotary", _rotary, (normal(64, 8, 128), angles.cos(), angles.sin())),
        Case("FusedSDPA", "sdpa", partial(_prefill, mode), tile),
        Case("FusedSDPA in slices", "sdpa_slices", partial(_slices, mode), long_run),
        Case("mixture_of_experts", "moe", _experts, (normal(64, 256), weights, ids, *matrices)),
        Case("experts without a gate", "moe", _ungated_experts, (normal(64, 256), weights, ids, *matrices[:12])),
        Case("paged attention", None, _decode, (normal(2, 8, 128), torch.tensor([200, 30]), *cache, *two_tables)),
        Case("sampling noise", None, _noise, (keys, torch.arange(4), extreme_bits)),
    ]


@torch.inference_mode()
def check_kernels(device: Device) -> Iterator[Result]:
    for case in _cases(device.softmax_mode):
        if case.kernel and not getattr(device.kernels, case.kernel):
            yield skipped(case.name, case.kernel, device)
            continue
        advice = way_around(case.kernel) if case.kernel else "Please report this, with --json."
        inputs = [(x.bfloat16() if x.is_floating_point() else x).to(device.type) for x in case.inputs]
        try:
            actual = Compiler(device).compile(case.run)(True, *inputs).cpu().float()
            expected = case.run(False, *case.inputs)
            error = float((actual - expected).abs().max() / expected.abs().max())
        except Exception as problem:
            yield failure(case.name, problem, advice)
            continue
        yield compared(case.name, error, TOLERANCE, advice)
