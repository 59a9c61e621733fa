"""What one request's activations do must never change another's, by a single bit."""

from dataclasses import replace

import pytest
import torch

from tests.support.devices import open_device
from tests.support.toy import KV_HEADS, LIMITS, RULE, Layer, Toy, forward_logits, plan, request, toy_runner
from vllm_gaudi.cache.fp8_scales import Fp8Scales
from vllm_gaudi.cache.layer import LayerAttention

PROMPT = [1, 2, 3, 4, 5, 6]


class Overflowing(Layer):
    """In the first layer, the token whose embedding starts with a great number gets `value` in some projections."""

    spoiled = ()
    value = 0.0

    def project(self, x):
        parts = dict(zip("qkv", super().project(x), strict=True))
        marked = x[:, :1, None] > 500
        return [torch.where(marked, self.value, part) if name in self.spoiled else part for name, part in parts.items()]


def overflowing_toy(dtype, rule, spoiled, value, length=LIMITS.max_length):
    model = Toy(layer=Overflowing, rules=(rule,), length=length).in_dtype(dtype)
    model.embed.weight[13, 0] = 1000
    model.layers[0].spoiled = spoiled
    model.layers[0].value = value
    return model


def others_logits(device, model):
    runner = toy_runner(device, model=model)
    admitted = [request("good", PROMPT), request("bad", [7, 8, 9] + [13] * 28), request("late", [4, 5, 6])]
    blocks = {"good": [1], "bad": [2, 3], "late": [4]}
    return [
        forward_logits(runner, model, plan(admitted, blocks, good=(0, 4), bad=(0, 29)))[: 4 + 3],  # with bad's prefix
        forward_logits(runner, model, plan(good=(4, 1), bad=(29, 1)))[:1],
        forward_logits(runner, model, plan(good=(5, 1), bad=(30, 1), late=(0, 3)))[[0, 2, 3, 4]],
        forward_logits(runner, model, plan([request("next", PROMPT)], {"next": [2]}, ["bad"], next=(0, 5))),
        forward_logits(runner, model, plan(next=(5, 1))),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", [RULE, replace(RULE, soft_cap=2)], ids=["plain", "capped"])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "qkv"])
def test_an_overflow_reaches_no_neighbour_no_shared_prefix_and_no_later_request(device, dtype, rule, spoiled):
    expected = torch.cat(others_logits(device, overflowing_toy(dtype, rule, "", 0.0)))
    assert expected.isfinite().all()
    for value in (torch.inf, -torch.inf, torch.nan, torch.finfo(dtype).max / 2):
        actual = torch.cat(others_logits(device, overflowing_toy(dtype, rule, spoiled, value)))
        assert torch.equal(actual, expected), value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_query_that_overflows_reads_nothing_of_its_neighbour(device, dtype):
    def own_logits(neighbour):
        model = overflowing_toy(dtype, RULE, "q", torch.finfo(dtype).max / 4)
        admitted = [request("other", neighbour), request("bad", [7, 8, 13])]
        step = plan(admitted, {"other": [1], "bad": [2]}, other=(0, 9), bad=(0, 3))
        return forward_logits(toy_runner(device, model=model), model, step)[9:]

    torch.testing.assert_close(own_logits(range(20, 29)), own_logits(range(30, 39)), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("generation", ["GAUDI2", "GAUDI3"])
def test_an_fp8_cache_saturates_and_spares_the_others(device_type, generation, monkeypatch):
    monkeypatch.setenv("STANDIN_GENERATION", generation)
    device = open_device(device_type)

    def logits(spoiled, value):
        model = overflowing_toy(torch.bfloat16, RULE, spoiled, value)
        for layer in model.layers:
            scales = Fp8Scales.for_device(*torch.ones(2, KV_HEADS), device.fp8_limit, device.type)
            layer.paged = LayerAttention(replace(layer.paged.spec, fp8=True), scales)
        found = torch.cat(others_logits(device, model))
        assert all(layer.paged.cache.keys.float().isfinite().all() for layer in model.layers)
        return found

    expected = logits("", 0.0)
    assert expected.isfinite().all()
    for value in (300.0, 500.0, -torch.inf, torch.nan):
        assert torch.equal(logits("qkv", value), expected), value


def test_a_long_run_ignores_an_overflow_left_in_its_blocks(device):
    def logits(spoiled):
        model = overflowing_toy(torch.float16, RULE, spoiled, torch.inf, length=2400)
        runner = toy_runner(device, model=model, limits=replace(LIMITS, max_tokens=2400, max_length=2400), blocks=151)
        blocks = list(range(1, 151))
        forward_logits(runner, model, plan([request("bad", [13] * 48)], {"bad": [0, 1, 150]}, bad=(0, 48)))
        forward_logits(runner, model, plan([request("a", PROMPT * 399)], {"a": blocks}, ["bad"], a=(0, 5)))
        return forward_logits(runner, model, plan(a=(5, 2389)))

    assert torch.equal(logits("kv"), logits(""))
