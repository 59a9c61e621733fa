from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from tests.support.devices import load_bridge, needs_standin
from tests.support.toy import LIMITS, RULE, Toy, forward_logits, plan, request, toy_runner
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.card import Card
from vllm_gaudi.runner.synthetic import run_shape
from vllm_gaudi.step.context import current_step

RULES = [
    (RULE,),
    (replace(RULE, window=9),),
    (replace(RULE, chunk=8),),
    (replace(RULE, soft_cap=2),),
    (replace(RULE, window=20), RULE),
]


@pytest.mark.parametrize("rules", RULES)
def test_chunks_and_decodes_in_scattered_blocks_match_the_plain_model(device, rules):
    model = Toy(rules=rules)
    runner = toy_runner(device, model=model)
    tokens = [number * 7 % 50 for number in range(60)]
    steps = [plan([request("a", tokens)], {"a": [9, 2, 30, 5]}, a=(0, 21))]
    steps += [plan(a=step) for step in ((21, 1), (22, 37), (59, 1))]
    actual = torch.cat([forward_logits(runner, model, step) for step in steps])
    torch.testing.assert_close(actual, Toy(rules=rules).plain_logits(tokens), atol=1e-3, rtol=0)


LONG_PROMPT = torch.randint(50, (4500,), generator=torch.Generator().manual_seed(0)).tolist()


def long_prompts_logits(device, dtype, compiled):
    """On a card its chunks run as diagonals and slices, from positions inside a block and beside a single token."""
    model = Toy(length=4500).in_dtype(dtype)
    runner = toy_runner(device, compiled, model, replace(LIMITS, max_tokens=2400, max_length=4500), blocks=300)
    sliced = any("slice" in recipe.family for shapes in runner.cache.shapes() for recipe in shapes[0].recipes())
    assert sliced == device.kernels.sdpa_slices
    admitted = [request("long", LONG_PROMPT), request("short", [4])]
    blocks = {"long": list(range(299, 1, -1)), "short": [1]}
    first = forward_logits(runner, model, plan(admitted, blocks, long=(0, 2100)))
    second = forward_logits(runner, model, plan(long=(2100, 1303), short=(0, 1)))[1:]
    third = forward_logits(runner, model, plan(long=(3403, 1097)))
    return torch.cat((first, second, third))


def test_long_chunks_match_the_plain_model(device):
    actual = long_prompts_logits(device, torch.float32, compiled=False)
    torch.testing.assert_close(actual, Toy(length=4500).plain_logits(LONG_PROMPT), atol=1e-3, rtol=0)


@needs_standin
@pytest.mark.parametrize("softmax", ["default", "fast"])
def test_slices_in_bfloat16_are_as_precise_as_tiles_and_break_no_rule_of_the_bridge(softmax):
    bridge = load_bridge()._compile
    bridge.clear_findings()
    expected = Toy(length=4500).bfloat16().float().plain_logits(LONG_PROMPT)
    sliced = Card(Settings(VLLM_GAUDI_SOFTMAX=softmax))
    tiled = Card(Settings.read({"VLLM_GAUDI_FUSED_SDPA_SLICES": "0"}))
    assert (sliced.kernels.sdpa_slices, tiled.kernels.sdpa_slices) == (True, False)
    slices_error = (long_prompts_logits(sliced, torch.bfloat16, compiled=softmax == "default") - expected).abs()
    tiles_error = (long_prompts_logits(tiled, torch.bfloat16, compiled=False) - expected).abs()
    assert slices_error.mean() < 1.2 * tiles_error.mean() < 0.02 * expected.std()
    assert bridge.findings() == []


@needs_standin
def test_warming_a_diagonal_or_a_slice_leaves_the_cache_of_requests_alone(card):
    runner = toy_runner(card, model=Toy(length=2400), limits=replace(LIMITS, max_tokens=2400, max_length=2400))
    for family in runner.cache.shapes():
        run_shape(runner, family[0])
    assert {"prefill diagonal of attention 0", "prefill slice of attention 0"} < {
        r.family for r in runner.monitor.recipes
    }
    for layer in runner.cache.layers:
        written = layer.cache.keys.cpu().flatten(1).any(-1)
        assert written.nonzero().tolist() == [[0]]


@needs_standin
def test_without_slices_a_long_prompt_never_calls_their_op(card, monkeypatch):
    op = torch.ops.hpu.sdpa_recomp_fwd
    monkeypatch.setattr(torch.ops.hpu, "sdpa_recomp_fwd", Mock(wraps=op, default=op.default))
    without = Card(Settings.read({"VLLM_GAUDI_FUSED_SDPA_SLICES": "0"}))
    actual = long_prompts_logits(without, torch.float32, compiled=False)
    torch.testing.assert_close(actual, Toy(length=4500).plain_logits(LONG_PROMPT), atol=1e-3, rtol=0)
    assert not torch.ops.hpu.sdpa_recomp_fwd.called
    long_prompts_logits(card, torch.float32, compiled=False)
    assert torch.ops.hpu.sdpa_recomp_fwd.called


@needs_standin
def test_the_host_waits_for_each_chunk_of_a_prompt(card):
    """As the engine does with the delay: it launches a step, and then asks for the result of the one before."""
    runner = toy_runner(card)
    bridge = load_bridge()._compile
    bridge.clear_findings()
    steps = [plan([request("a", [1] * 60)], {"a": [1, 2, 3, 4]}, a=(0, 10))]
    steps += [plan(a=(start, 10)) for start in range(10, 60, 10)]
    finishes = []
    with bridge.recording() as record:
        for step in steps:
            runner.execute_model(step)
            finishes.append(runner.sample_tokens())
            if len(finishes) == 2:
                finishes.pop(0)()
    assert bridge.findings() == []
    assert (record.events.count("w"), record.events.count("S")) == (5, 0)


def test_a_token_past_the_admitted_ones_comes_from_the_device(device):
    model = Toy()
    runner = toy_runner(device, model=model)
    admitted = [request("a", [1], logit_bias={11: 99}), request("b", [2, 3], logit_bias={22: 99})]
    runner.execute_model(plan(admitted, {"a": [1], "b": [2]}, a=(0, 1), b=(0, 2)))
    runner.sample_tokens()  # and the host never reads the result
    expected = torch.stack([Toy().plain_logits(tokens)[-1] for tokens in ([2, 3, 22], [1, 11])])
    torch.testing.assert_close(forward_logits(runner, model, plan(b=(2, 1), a=(1, 1))), expected, atol=1e-3, rtol=0)


@torch.inference_mode()
def test_a_later_step_leaves_an_earlier_ones_hidden_states_alone(device):
    runner = toy_runner(device)
    first = runner.forward(runner.prepare(plan([request("a", [1, 2, 3, 4])], {"a": [1]}, a=(0, 2))))
    before = first.states[:2].cpu().clone()
    runner.forward(runner.prepare(plan(a=(2, 2))))
    assert torch.equal(first.states[:2].cpu(), before)


@pytest.mark.parametrize("fails", [False, True])
def test_the_context_ends_with_the_step(cpu, fails):
    model = Toy()
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(current_step().shape.tokens // (not fails)))
    try:
        forward_logits(toy_runner(cpu, model=model), model, plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
    except ZeroDivisionError:
        seen.append("failed")
    assert seen == ["failed" if fails else 32]
    with pytest.raises(AssertionError, match="no step is running"):
        current_step()


def test_each_launched_step_is_sampled_exactly_once(cpu):
    runner = toy_runner(cpu)
    assert runner.execute_model(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
    with pytest.raises(AssertionError, match="has not been sampled"):
        runner.execute_model(plan(a=(2, 1)))
    runner.sample_tokens()
    with pytest.raises(AssertionError, match="launched no step"):
        runner.sample_tokens()
