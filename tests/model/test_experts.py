"""A card's experts as a launch of their own, in a toy decoder against its plain reference."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from tests.runner.test_runner import assert_right, serve
from tests.support.devices import load_bridge, needs_standin
from tests.support.toy import LIMITS, WIDTH, Layer, Toy, forward_logits, plan, request, toy_runner
from vllm_gaudi.compile.region import Region
from vllm_gaudi.model.experts import ExpertsOp, HeldExperts, LayerExperts
from vllm_gaudi.ops import Experts, Routing, mixture_of_experts, select_gating
from vllm_gaudi.ops.gathered_moe import StackedExperts, views_of
from vllm_gaudi.runner.synthetic import run_shape
from vllm_gaudi.runner.warmup import every_shape, largest_shapes, warm_up

pytestmark = needs_standin
COUNT = 16
INNER = 64
GATING = select_gating(Routing(COUNT, top_k=2))
TOKEN_FLOPS = 2 * 2 * 3 * WIDTH * INNER


class WithExperts(Layer):
    def __init__(self, rule):
        super().__init__(rule)
        self.router = nn.Linear(WIDTH, COUNT)
        self.stacks = (torch.randn(COUNT, 2 * INNER, WIDTH) / 8, torch.randn(COUNT, WIDTH, INNER) / 8)

    def forward(self, positions, hidden_states, residual):
        attended, residual = super().forward(positions, hidden_states, residual)
        return attended + self.experts(attended, *GATING(attended, self.router(attended))), residual

    def plain(self, x):
        attended = super().plain(x)
        routed = GATING(attended, self.router(attended))
        return attended + mixture_of_experts(attended, *routed, Experts(*map(list, self.stacks)))


@torch.inference_mode()
def runner_with_experts(card, most_gathered=2, **options):
    model = Toy(layer=WithExperts)
    runner = toy_runner(card, model=model, limits=replace(LIMITS, fewest_rows=8), **options)
    for layer in model.layers:
        stacks = [stack.to("hpu") for stack in layer.stacks]
        held = HeldExperts(Experts(*map(views_of, stacks)), StackedExperts(*stacks, "silu", 0, False, COUNT))
        layer.experts = LayerExperts(held, card.kernels, COUNT, most_gathered, runner.compiler)
    ExpertsOp([layer.experts for layer in model.layers], runner.buckets, runner.compiler)
    return runner, model


def test_they_compile_once_for_each_size_of_tokens_and_never_after_ready(card):
    bridge = load_bridge()._compile
    bridge.clear_findings()
    runner, model = runner_with_experts(card, compiled=True, verify=False)
    warm_up(runner, every_shape(runner), show_progress=False)
    before = bridge.snapshot()
    for seed in range(2):
        assert_right(serve(runner, seed), model=Toy(layer=WithExperts))
    assert [bridge.snapshot()[name] for name in ("graphs", "recipes")] == [before["graphs"], before["recipes"]]
    assert bridge.findings() == []
    experts = model.layers[1].experts
    assert isinstance(experts.run_listed, Region) and experts.run_gathered.replayed_calls
    assert len(experts.run_listed._replays) == len({*runner.buckets.tokens, *runner.buckets.rows})


def test_the_memory_of_the_largest_gather_is_measured(card):
    runner, model = runner_with_experts(card, most_gathered=4)
    experts = model.layers[0].experts
    experts.run_gathered = mock.Mock(wraps=experts.run_gathered)
    for shape in largest_shapes(runner):
        if shape.tokens == runner.buckets.tokens[-1]:
            run_shape(runner, shape)
    assert {len(call.args[-1]) for call in experts.run_gathered.call_args_list} == {4}


@pytest.mark.parametrize("most_gathered", [0, 2])
@pytest.mark.parametrize("lengths", [(1,), (1, 1), (1, 1, 1), (2,), (21,)])
def test_padding_costs_no_experts_work(card, most_gathered, lengths):
    def flops(runner, model):
        names = [str(number) for number in range(len(lengths))]
        admitted = [request(name, range(length)) for name, length in zip(names, lengths, strict=True)]
        steps = {name: (0, length) for name, length in zip(names, lengths, strict=True)}
        before = load_bridge()._compile.snapshot()["flops"]
        forward_logits(runner, model, plan(admitted, {name: [1 + int(name), 9] for name in names}, **steps))
        return load_bridge()._compile.snapshot()["flops"] - before

    idle_runner, idle = runner_with_experts(card)
    for layer in idle.layers:
        layer.experts = lambda x, weights, ids: x
    added = flops(*runner_with_experts(card, most_gathered)) - flops(idle_runner, idle)
    assert added == 2 * sum(lengths) * TOKEN_FLOPS
