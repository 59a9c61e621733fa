import pytest
import torch
import torch.nn.functional as F

from vllm_gaudi.ops import Experts, Gating, Routing, mixture_of_experts, select_gating

DEEPSEEK = Routing(256, 8, scoring="sigmoid", groups=8, top_groups=4, scale=2.5)
KIMI = Routing(384, 8, scoring="sigmoid", scale=2.8)


def plain_gating(logits, bias, routing):
    """One token, in plain Python. Returns {expert: weight}."""
    scores = (logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(0)).tolist()
    merit = scores if bias is None else [score + more for score, more in zip(scores, bias.tolist(), strict=True)]
    size = len(scores) // routing.groups
    groups = [range(start, start + size) for start in range(0, len(scores), size)]
    groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-1 if bias is None else -2 :]))
    chosen = sorted((e for group in groups[: routing.top_groups] for e in group), key=lambda e: -merit[e])
    chosen = chosen[: routing.top_k]
    total = sum(scores[e] for e in chosen) if routing.renormalize else 1
    return {e: routing.scale * scores[e] / total for e in chosen}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "routing",
    [DEEPSEEK, KIMI, Routing(8, 2), Routing(16, 3, renormalize=False), Routing(12, 3, groups=4, top_groups=2)],
)
def test_every_kernel_picks_the_reference_experts(device, routing, biased):
    torch.manual_seed(0)
    logits, bias = torch.randn(30, routing.experts), torch.randn(routing.experts) / 4 - 1 if biased else None
    for gating in {select_gating(routing), Gating(routing, "masked groups"), Gating(routing, "compact groups")}:
        weights, ids = gating(None, logits.to(device.type), bias.to(device.type) if biased else None)
        for row, row_weights, row_ids in zip(logits, weights.tolist(), ids.tolist(), strict=True):
            expected = plain_gating(row, bias, routing)
            assert dict(zip(row_ids, row_weights, strict=True)) == pytest.approx(expected, abs=1e-5)


def test_the_selector_goes_by_logical_experts():
    def kernel(experts, redundant):
        return select_gating(Routing(experts, 8, redundant, groups=8, top_groups=4)).kernel

    assert kernel(256, 0) == kernel(256 + 33, 33) == "compact groups"
    assert kernel(256, 128) == "masked groups"
    assert select_gating(KIMI).kernel == "ungrouped"
    assert select_gating(Routing(8, 2, custom=print)).kernel == "custom"


@pytest.mark.parametrize("bad", [{"top_k": 9}, {"groups": 3}, {"top_groups": 2}, {"scoring": "tanh"}])
def test_impossible_routings_are_refused(bad):
    with pytest.raises(ValueError, match=r"top_k|groups|scoring"):
        Routing(**{"experts": 8, "top_k": 2, **bad})


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(("first", "count", "per_call"), [(0, 16, None), (0, 16, 5), (8, 8, None), (3, 1, None)])
def test_experts_match_a_plain_loop(device, first, count, per_call, activation, on_input):
    torch.manual_seed(0)
    x, gate_up, down = torch.randn(9, 12), torch.randn(16, 20, 12) / 3, torch.randn(16, 12, 10) / 3
    weights, ids = torch.rand(9, 16).topk(3)
    act = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}[activation]
    expected = torch.zeros_like(x)
    for token, choice in ((first <= ids) & (ids < first + count)).nonzero():
        expert, weight = ids[token, choice], weights[token, choice]
        gate, up = (gate_up[expert] @ (x[token] * (weight if on_input else 1))).chunk(2)
        expected[token] += down[expert] @ (act(gate) * up) * (1 if on_input else weight)

    local = ([w.to(device.type) for w in stacked[first : first + count]] for stacked in (gate_up, down))
    experts, inputs = Experts(*local, activation, first, on_input), [t.to(device.type) for t in (x, weights, ids)]
    for fused in {False, device.kernels.moe}:
        actual = mixture_of_experts(*inputs, experts, fused=fused, experts_per_call=per_call)
        torch.testing.assert_close(actual.cpu(), expected, atol=2e-5, rtol=0)
