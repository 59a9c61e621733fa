import pytest
import torch

from tests.support.devices import load_bridge, needs_standin
from tests.support.toy import plain_attention
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.ops import AttentionRule, BlockList, KVCache
from vllm_gaudi.ops.partial import merge
from vllm_gaudi.ops.sliced_attention import attend_causally, attend_to_slice

RULE = AttentionRule(0.7)
EARLIER = 2000


def attend(query, own_keys, own_values, keys, values, start, *blocks):
    diagonal = attend_causally(query, own_keys, own_values, RULE.scale, "None")
    earlier = attend_to_slice(query, KVCache(keys, values, 1024), BlockList(*blocks), start, RULE.scale, "None")
    return merge(diagonal, earlier).output


@needs_standin
@pytest.mark.parametrize("length", [1024, 5120])
@torch.inference_mode()
def test_a_long_run_is_one_launch_whose_masked_calls_are_bounded(card, length):
    torch.manual_seed(0)
    query, keys, values = (torch.randn(EARLIER + length, heads, 4) for heads in (2, 1, 1))
    inputs = (query[EARLIER:], keys[EARLIER:], values[EARLIER:], keys[:2048], values[:2048], torch.tensor([EARLIER]))
    inputs = [x.to("hpu") for x in (*inputs, *BlockList.join([[0, 1]], 1024))]
    bridge = load_bridge()._compile
    bridge.clear_findings()
    results = []
    with bridge.recording() as record:
        peak = card.peak_memory(lambda: results.append(Compiler(card).compile(attend)(*inputs)))
    expected = plain_attention(query[EARLIER:], keys, values, RULE, EARLIER)
    torch.testing.assert_close(results[0].cpu(), expected, atol=1e-4, rtol=0)
    assert (record.events.replace("S", ""), bridge.findings()) == ("G", [])
    assert peak < 4 * 2048 * 2048 * (2 + 2)  # the scores of two heads, and two masks
