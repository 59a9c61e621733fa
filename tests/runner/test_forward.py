import pytest
import torch

from tests.support.toy import Toy, plan, request, toy_runner
from vllm_gaudi.ops import AttentionRule

RULES = [AttentionRule(0.5), AttentionRule(0.5, window=9), AttentionRule(0.5, chunk=8), AttentionRule(0.5, soft_cap=2)]


@torch.inference_mode()
def logits(runner, step):
    batch = runner.prepare(step)
    return runner.decoder.model.compute_logits(runner.forward(batch).states[: batch.real_tokens]).cpu()


@pytest.mark.parametrize("rule", RULES)
def test_chunks_and_decodes_in_scattered_blocks_match_the_plain_model(device, rule):
    runner, tokens = toy_runner(device, model=Toy(rule=rule)), [n * 7 % 50 for n in range(60)]
    parts = [logits(runner, plan([request("a", tokens)], {"a": [9, 2, 30, 5]}, a=(0, 21)))]
    parts += [logits(runner, plan(a=step)) for step in ((21, 1), (22, 37), (59, 1))]
    torch.testing.assert_close(torch.cat(parts), Toy(rule=rule).plain_logits(tokens), atol=1e-3, rtol=0)


def test_a_token_past_the_known_ones_comes_from_the_feed(device):
    runner = toy_runner(device)
    logits(runner, plan([request("a", [1]), request("b", [2, 3])], {"a": [1], "b": [2]}, a=(0, 1), b=(0, 2)))
    with torch.inference_mode():
        runner.forward.feed.copy_(torch.tensor([11, 22, 0, 0, 0]))
    expected = torch.stack([Toy().plain_logits(tokens)[-1] for tokens in ([2, 3, 22], [1, 11])])
    torch.testing.assert_close(logits(runner, plan(b=(2, 1), a=(1, 1))), expected, atol=1e-3, rtol=0)


def test_a_request_that_overflows_spoils_neither_its_neighbour_nor_its_blocks(device):
    model = Toy()
    model.embed.weight[13] = torch.nan
    runner, expected = toy_runner(device, model=model), Toy().plain_logits([1, 2, 3, 4])
    admitted = [request("good", [1, 2, 3, 4]), request("bad", [13] * 9)]
    first = logits(runner, plan(admitted, {"good": [1], "bad": [2]}, good=(0, 3), bad=(0, 8)))
    second = logits(runner, plan(good=(3, 1), bad=(8, 1)))
    torch.testing.assert_close(torch.cat((first[:3], second[:1])), expected, atol=1e-3, rtol=0)
    reused = logits(runner, plan([request("next", [1, 2])], {"next": [2]}, ["bad"], next=(0, 2)))
    torch.testing.assert_close(reused, expected[:2], atol=1e-3, rtol=0)
