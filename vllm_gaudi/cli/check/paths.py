"""Runs each quick path of a card, compiled, against the plain way in float32 on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_gaudi import ops
from vllm_gaudi.cache.page_mover import trade_pages
from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.cli.check.results import Result, compared, failure
from vllm_gaudi.cli.check.switches import skipped, way_around
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.features.lora.linear import gathered_term
from vllm_gaudi.ops import sortless
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.ops.gathered_moe import StackedExperts, views_of
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.ops.paged_attention import Reading, attend_decodes
from vllm_gaudi.ops.recurrence import DeltaNet
from vllm_gaudi.ops.sampling import candidates
from vllm_gaudi.ops.shared_attention import attend_to_shared
from vllm_gaudi.ops.sliced_attention import attend_causally

Pairs = Iterator[tuple[Tensor, Tensor]]  # the device's result, and the right one
TOLERANCE = 0.03  # of the largest value
FP8_TOLERANCE = 0.08
_RULE = ops.AttentionRule(scale=128**-0.5)
_BLOCK = 128


def _normal(*shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape)).bfloat16()


def _on_device(device: Device, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return Compiler(device).compile(function)(*(x.to(device.type, copy=True) for x in inputs)).cpu().float()


def _plain_decodes(query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, tables: list[list[int]]) -> Tensor:
    cache = ops.KVCache(keys.float(), values.float(), _BLOCK)
    return ops.paged_attention(query.float(), positions, cache, ops.BlockList.join(tables, _BLOCK), _RULE)


def _in_place(device: Device) -> Pairs:
    """Block 5 trades places with block 2, after which the first four hold all."""
    query, keys, values = _normal(2, 8, 128), _normal(6 * _BLOCK, 2, 128), _normal(6 * _BLOCK, 2, 128)
    positions = torch.tensor([200, 30])
    pool = tuple(tensor.to(device.type, copy=True) for tensor in (keys, values))
    Compiler(device).compile(trade_pages)(pool, (_BLOCK, _BLOCK), torch.tensor([[5, 2], [2, 5]]).to(device.type))

    def attend(query: Tensor, positions: Tensor, *blocks: Tensor) -> Tensor:
        scene = (ops.KVCache.of(pool, _BLOCK), ops.BlockList(*blocks), _RULE)
        return attend_decodes(query, positions, *scene, None, Reading(in_place=True)).output

    blocks = (torch.arange(4), torch.tensor([0, 0, 1, 0]), torch.tensor([1 << 30, _BLOCK, 0, 0]))
    actual = _on_device(device, attend, query, positions, *blocks)
    yield actual, _plain_decodes(query, positions, keys, values, [[3, 1], [5]])


def _fp8_attention(device: Device) -> Pairs:
    query = _normal(2, 8, 128)
    keys, values = (_normal(4 * _BLOCK, 2, 128).to(FP8) for _ in range(2))
    positions = torch.tensor([200, 30])
    tables = [[3, 1], [2]]

    def attend(query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, *blocks: Tensor) -> Tensor:
        scene = (ops.KVCache(keys, values, _BLOCK), ops.BlockList(*blocks), _RULE)
        return attend_decodes(query, positions, *scene, None, Reading(fp8_limit=device.fp8_limit)).output

    actual = _on_device(device, attend, query, positions, keys, values, *ops.BlockList.join(tables, _BLOCK, 4))
    yield actual, _plain_decodes(query, positions, keys, values, tables)


def _shared_prefix(device: Device) -> Pairs:
    query, keys, values = _normal(2, 8, 128), _normal(4 * _BLOCK, 2, 128), _normal(4 * _BLOCK, 2, 128)

    def attend(query: Tensor, readers: Tensor, keys: Tensor, values: Tensor, ids: Tensor) -> Tensor:
        return attend_to_shared(query, readers, ops.KVCache(keys, values, _BLOCK), ids, _RULE).output

    readers = torch.tensor([[True, True], [True, False]])
    actual = _on_device(device, attend, query, readers, keys, values, torch.tensor([3, 1]))
    yield actual, _plain_decodes(query, torch.tensor([2 * _BLOCK] * 2), keys, values, [[3, 1], [3]])


def _expanded_latent(device: Device) -> Pairs:
    """The values are narrower than the keys."""
    query, cached = _normal(512, 2, 192), _normal(512, 1, 576)
    matrices = [_normal(2, 128, 512, scale=512**-0.5) for _ in range(2)]

    def attend(query: Tensor, cached: Tensor, *matrices: Tensor) -> Tensor:
        return attend_causally(query, *Expansion(*matrices).expand(cached), _RULE.scale, device.softmax_mode).output

    expansion = Expansion(*(matrix.float() for matrix in matrices))
    positions = torch.arange(512)
    scene = (ops.KVCache.of([cached.float()], _BLOCK), ops.BlockList.join([range(4)], _BLOCK), _RULE)
    absorbed = ops.prefill_attention(expansion.absorb(query.float()), positions, torch.zeros_like(positions), *scene)
    yield _on_device(device, attend, query, cached, *matrices), expansion.project(absorbed)


def _experts(device: Device, tokens: int, run: Callable[[StackedExperts, ops.Experts], Callable[..., Tensor]]) -> Pairs:
    """Some choices name an expert that is not here, as padding does."""
    stacks = [_normal(8, 256, columns, scale=0.1) for columns in (256, 128)]
    x = _normal(tokens, 256)
    weights, ids = torch.randn(tokens, 9).softmax(-1).topk(3)
    ids[0, 0] = 8
    gate_up, down = (stack.to(device.type) for stack in stacks)
    stacked = StackedExperts(gate_up, down, "silu", 0, False, 8)
    actual = _on_device(device, run(stacked, ops.Experts(views_of(gate_up), views_of(down))), x, weights, ids)
    plain = ops.Experts(list(stacks[0].float()), list(stacks[1].float()))
    yield actual, ops.mixture_of_experts(x.float(), weights, ids, plain)


def _gathered_experts(device: Device) -> Pairs:
    """Larger steps give the fused kernel views of the same stacks."""
    yield from _experts(device, 2, lambda stacked, listed: stacked.run)
    yield from _experts(device, 64, lambda stacked, listed: partial(listed.run, kernels=device.kernels))


def _tuned_experts(device: Device) -> Pairs:
    def run(stacked: StackedExperts, listed: ops.Experts) -> Callable[..., Tensor]:
        own = ops.Experts([each.clone() for each in listed.gate_up], [each.clone() for each in listed.down])
        return lambda x, weights, ids: own.run(x, weights, ids, device.kernels, total=9)

    yield from _experts(device, 64, run)


def _gathered_adapters(device: Device) -> Pairs:
    """There are eight slots of rank 2, of which the third and the seventh are in use."""
    x, a, b = _normal(4, 256), _normal(16, 256), _normal(16, 128)
    slots = torch.tensor([[3], [0], [7], [3]])
    rows = torch.tensor([4, 5, 12, 13])

    def add(x: Tensor, slots: Tensor, a: Tensor, b: Tensor, rows: Tensor, owners: Tensor) -> Tensor:
        return gathered_term(x, slots, a, [b], rows, owners)

    is_own = slots == 1 + torch.arange(16) // 2
    yield _on_device(device, add, x, slots, a, b, rows, 1 + rows // 2), (x.float() @ a.float().T * is_own) @ b.float()


def _sortless_filter(device: Device) -> Pairs:
    """Compares the odds that are kept, since rounding may move the edge by an unlikely token."""
    logits = 3 * _normal(4, 2 * sortless.SMALLEST_VOCABULARY).float()
    ones = torch.ones(4, 1)
    for keep, top_k in ((sortless.candidates_among_best, 20), (sortless.candidates_by_search, logits.shape[1])):
        options = (0.8 * ones, 0 * ones, top_k * ones, torch.tensor([[0.1], [0.5], [0.9], [1.0]]))
        kept = (_on_device(device, keep, logits, *options), candidates(logits, *options))
        actual, right = (each * logits.softmax(-1) for each in kept)
        yield torch.cat((actual, actual.sum(-1, keepdim=True)), 1), torch.cat((right, right.sum(-1, keepdim=True)), 1)


def _in_place_state(device: Device) -> Pairs:
    """Two of four rows take two steps."""
    plain = StateSpec(1024, 4, torch.float32, (torch.float32,) * 2, 8, DeltaNet(4, 2, 128, 128))
    weights = (torch.randn(4, 1024) / 2, torch.zeros(1024), -torch.rand(4) / 10, torch.randn(4))
    given = (torch.randn(2, 1024 + 8), torch.tensor([2, 0]), torch.tensor([5, 0]))
    states = [torch.randn(4, *shape) for shape in plain.state_shapes]

    def advance(function: Callable[..., Tensor], place: str) -> list[Tensor]:
        own: Any = [tuple(tensor.to(place, copy=True) for tensor in each) for each in (given, states, weights)]
        outputs = [function(*own[0], own[1], own[2]).cpu() for _ in range(2)]
        return [*outputs, own[1][1].cpu()]

    in_place = Compiler(device).compile(replace(plain, in_place_from=2).advance_decodes)
    yield from zip(advance(in_place, device.type), advance(plain.advance_decodes, "cpu"), strict=True)


_CASES: dict[str, tuple[str, Callable[[Device], Pairs]]] = {  # each with its name in the table of fused kernels
    "decode in place": ("in_place_decode", _in_place),
    "decode in FP8": ("fp8_attention", _fp8_attention),
    "shared prefix": ("shared_prefix", _shared_prefix),
    "expanded latent": ("expanded_latent", _expanded_latent),
    "gathered experts": ("gathered_experts", _gathered_experts),
    "tuned experts": ("moe_tuning", _tuned_experts),
    "gathered adapters": ("gathered_adapters", _gathered_adapters),
    "filter without a sort": ("sortless_filter", _sortless_filter),
    "state in place": ("in_place_state", _in_place_state),
}


@torch.inference_mode()
def check_paths(device: Device) -> Iterator[Result]:
    for name, (path, pairs) in _CASES.items():
        if not getattr(device.kernels, path):
            yield skipped(name, path, device)
            continue
        torch.manual_seed(0)
        try:
            errors = [(actual - right).abs().max() / right.abs().max() for actual, right in pairs(device)]
        except Exception as problem:
            yield failure(name, problem, way_around(path))
            continue
        tolerance = FP8_TOLERANCE if path == "fp8_attention" else TOLERANCE
        yield compared(name, float(torch.stack(errors).max()), tolerance, way_around(path))
