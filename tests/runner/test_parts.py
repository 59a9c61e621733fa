"""A made-up feature joins the stages as a part: each request's own number is added to its tokens in every layer."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.support.toy import Layer, Toy, forward_logits, plan, request, toy_runner
from vllm_gaudi.runner.warmup import every_shape, warm_up
from vllm_gaudi.step.context import step_input
from vllm_gaudi.step.layout import Section
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Recipe
from vllm_gaudi.step.types import ExtraLaunch


class Nudge(NamedTuple):
    amount: int


class Amounts(NamedTuple):
    amounts: object


AMOUNTS = Section(Amounts)


class Nudges(Part):
    sections = (AMOUNTS,)
    step_inputs = ("nudges",)

    def __init__(self):
        self.by_row = np.zeros(4, np.int32)

    def admit(self, row, request):
        self.by_row[row] = (request.attached(Nudge) or Nudge(0)).amount

    def write(self, step):
        step.records[AMOUNTS] = Amounts(self.by_row[step.batch.rows()])

    def inputs(self, step):
        return {"nudges": step.read(AMOUNTS).amounts[:, None].float()}


class NudgedLayer(Layer):
    amount = 0

    def forward(self, positions, hidden_states, residual):
        hidden, residual = super().forward(positions, hidden_states, residual)
        return hidden * (1 + step_input("nudges")), residual

    def plain(self, x):
        return super().plain(x) * (1 + self.amount)


def plain_logits(tokens, amount):
    model = Toy(layer=NudgedLayer)
    for layer in model.layers:
        layer.amount = amount
    return model.plain_logits(tokens)


def test_each_token_gets_its_own_requests_input_in_replayed_graphs(device):
    model = Toy(layer=NudgedLayer)
    runner = toy_runner(device, compiled=True, model=model, parts=[Nudges()])
    for amount in (2, 3):
        admitted = [request("a", [1, 2, 3]).with_attached(Nudge(amount)), request("b", [4, 5])]
        logits = forward_logits(runner, model, plan(admitted, {"a": [1], "b": [2]}, a=(0, 3), b=(0, 2)))
        expected = torch.cat((plain_logits([1, 2, 3], amount), plain_logits([4, 5], 0)))
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    assert runner.forward._embed.replayed_calls == 1
    assert [layer.forward.replayed_calls for layer in model.layers] == [1, 1]


class Noting(Part):
    def __init__(self):
        self.heard = []

    def launch(self, size):
        return ExtraLaunch(lambda: self.heard.append(f"launch {size}"), Recipe("noting", (size,)))

    def admit(self, row, request):
        self.heard.append("admit")

    def write(self, step):
        self.heard.append("write")
        step.launches.append(self.launch(1))

    def before_model(self, batch):
        self.heard.append("before_model")

    def after_head(self, batch):
        self.heard.append("after_head")

    def release(self, row):
        self.heard.append("release")

    def warmup_launches(self):
        return [self.launch(2)]


def test_a_part_hears_of_each_stage_in_order_and_its_recipes_are_counted(device):
    part = Noting()
    runner = toy_runner(device, parts=[part])
    warm_up(runner, every_shape(runner)[-1:])
    assert ("launch 2" in part.heard) == device.compiles_per_shape

    part.heard.clear()
    runner.execute_model(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
    runner.sample_tokens()()
    runner.execute_model(plan(released=["a"]))
    assert part.heard == ["admit", "write", "launch 1", "before_model", "after_head", "release"]
    assert Recipe("noting", (1,)) in runner.monitor.recipes


def test_a_section_holds_no_floats(cpu):
    part = Nudges()
    part.by_row = np.zeros(4)
    with pytest.raises(TypeError, match="Cannot cast"):
        toy_runner(cpu, parts=[part]).prepare(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))


def test_a_section_must_be_declared_and_only_once(cpu):
    with pytest.raises(AssertionError, match="two sections are named Amounts"):
        toy_runner(cpu, parts=[Nudges(), Nudges()])

    undeclared = Nudges()
    undeclared.sections = ()
    with pytest.raises(AssertionError, match="not among its `sections`"):
        toy_runner(cpu, parts=[undeclared]).prepare(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
