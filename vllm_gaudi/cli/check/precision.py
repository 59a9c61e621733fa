"""Runs what a card is known to compute badly unless it is asked in the right way, against the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.plugins import load_general_plugins

from vllm_gaudi import ops
from vllm_gaudi.cache.state.spec import StateSpec, read_states, write_states
from vllm_gaudi.cli.check.results import Result, compared, failure
from vllm_gaudi.cli.check.switches import way_around
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops.recurrence import DeltaNet
from vllm_gaudi.plugin.adopt.rotary_tables import LARGEST_ANGLE
from vllm_gaudi.step.opaque import Stored

Pairs = Iterator[tuple[Tensor, Tensor]]  # the device's result, and the right one
TOLERANCE = 0.03  # of the largest value
_POSITIONS = 1 << 18
_REPORT = "Please report this, with --json."


def _on_device(device: Device, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return Compiler(device).compile(function)(*(x.to(device.type) for x in inputs)).cpu().float()


def _large_scores(device: Device) -> Pairs:
    """All queries share one large channel, and so do all keys, which adds 1,000 to each score."""
    rule = ops.AttentionRule(scale=128**-0.5, large_scores=True)
    query, keys, values = (torch.randn(256, heads, 128).bfloat16() for heads in (4, 2, 2))
    query[..., -1] = 66
    keys[..., -1] = 170

    def attend(fused: bool, query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, *blocks: Tensor) -> Tensor:
        scene = (ops.KVCache(keys, values, 128), ops.BlockList(*blocks), rule)
        prompt = ops.prefill_attention(query, positions, torch.zeros_like(positions), *scene, fused=fused)
        return torch.cat((prompt, ops.paged_attention(query[-2:], positions[-2:], *scene)))[128:]

    positions = torch.arange(256)
    blocks = ops.BlockList.join([[0, 1]], 128)
    actual = _on_device(device, partial(attend, device.kernels.sdpa), query, positions, keys, values, *blocks)
    yield actual, attend(False, query.float(), positions, keys.float(), values.float(), *blocks)


def _state_layer(device: Device) -> Pairs:
    """A delta net reads a prompt in two runs, and then one further token."""
    recurrence = DeltaNet(heads=4, key_heads=2, key_size=128, value_size=128)
    plain = StateSpec(1024, 4, torch.float32, (torch.float32,) * 2, 8, recurrence)
    own = replace(plain, recurrence=replace(recurrence, norm_of_runs=device.l2_form))
    weights = (torch.randn(4, 1024) / 2, torch.zeros(1024), -torch.rand(4) / 10, torch.randn(4))
    inputs = torch.randn(129, 1024 + 8)

    def read(spec: StateSpec, place: str, prepare: Callable[..., Callable[..., Tensor]]) -> Tensor:
        states = tuple(torch.zeros(2, *shape, device=place) for shape in spec.state_shapes)
        shared = (states, tuple(weight.to(place) for weight in weights))
        row, length, *starts = (torch.tensor([number]).to(place) for number in (1, 64, 0, 64, 128))
        first, second, last = (part.to(place, copy=True) for part in inputs.split(64))

        def run(part: Tensor, length: Tensor, row: Tensor, start: Tensor, states: Stored, weights: Stored) -> Tensor:
            output, after = spec.advance_run(part, length, read_states(states, row, start), weights)
            write_states(states, row, after)
            return output

        advance_run = prepare(run)
        outputs = [advance_run(first, length, row, starts[0], *shared)]
        outputs.append(advance_run(second, length, row, starts[1], *shared))
        outputs.append(prepare(spec.advance_decodes)(last, row, starts[2], *shared))
        return torch.cat([output.cpu() for output in outputs])

    yield read(own, device.type, Compiler(device).compile), read(plain, "cpu", lambda function: function)


def _rotary_angles(device: Device) -> Pairs:
    """Tests a long table, built as a model's is, and the angles that some models work out on the device."""
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()), torch.device(device.type):
        layer = RotaryEmbedding(2, 2, _POSITIONS, 10000.0, True, torch.float32)
    angles = torch.arange(_POSITIONS, dtype=torch.float64)[:, None]
    right = torch.cat((angles.cos(), angles.sin()), dim=1).float()
    yield layer.cos_sin_cache.cpu(), right
    small = angles[:LARGEST_ANGLE].float()
    yield _on_device(device, lambda x: torch.cat((x.cos(), x.sin()), dim=1), small), right[:LARGEST_ANGLE]


@torch.inference_mode()
def check_precision(device: Device) -> Iterator[Result]:
    torch.manual_seed(0)
    cases = {
        "large scores": (_large_scores, "Pass --dtype float32 for models with large biases, such as Qwen2."),
        "state layer": (_state_layer, way_around("l2_norm") if device.kernels.l2_norm else _REPORT),
        "rotary angles": (_rotary_angles, _REPORT),
    }
    for name, (pairs, advice) in cases.items():
        try:
            errors = [(actual - right).abs().max() / right.abs().max() for actual, right in pairs(device)]
        except Exception as problem:
            yield failure(name, problem, advice)
            continue
        yield compared(name, float(torch.stack(errors).max()), TOLERANCE, advice)
