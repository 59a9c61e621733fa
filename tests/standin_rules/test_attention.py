"""sdpa_recomp_fwd against plain attention, and what it and FusedSDPA refuse."""

import pytest
import torch

from tests.support.devices import load_bridge, needs_standin

pytestmark = needs_standin
SCALE = 0.5


def inputs(queries=6, keys=8, dtype=torch.float32):
    """Two key heads, each with three query heads."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (1, 2, 3, queries, 4), "k": (1, 2, 1, keys, 4), "v": (1, 2, 1, keys, 4)}
    return {name: torch.randn(shape, generator=generator).to(dtype).to("hpu") for name, shape in shapes.items()}


def attend(q, k, v, mask=None, causal=False, mode="none", sums=True):
    return torch.ops.hpu.sdpa_recomp_fwd(q, k, v, mask, 0.0, SCALE, causal, sums, mode, None, "left")


def plain(q, k, v, mask=0):
    """Output, maxima and sums."""
    scores = q.cpu().float() @ k.cpu().float().mT * SCALE + mask
    maxima = scores.amax(-1, keepdim=True)
    return scores.softmax(-1) @ v.cpu().float(), maxima, (scores - maxima).exp().sum(-1, keepdim=True)


def assert_matches(results, expected):
    out, maxima, inverse_sums, _ = (result.cpu() for result in results)
    torch.testing.assert_close((out, maxima, 1 / inverse_sums), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 1, 1024), (1, 1, 1, 1024, 1024), (1, 2, 3, 1, 1024)])
def test_a_mask_may_be_broadcast(standin, mask_shape):
    tensors = inputs(1024, 1024)
    mask = torch.randn(mask_shape)
    assert_matches(attend(**tensors, mask=mask.to("hpu")), plain(**tensors, mask=mask))


def test_causal(standin):
    tensors = inputs(1024, 1024)
    mask = torch.full((1024, 1024), -torch.inf).triu(1)
    out, *_ = attend(**tensors, causal=True, sums=False)
    torch.testing.assert_close(out.cpu(), plain(**tensors, mask=mask)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("mode", "maxima_dtype", "sums_dtype", "factor"),
    [
        ("none", torch.bfloat16, torch.float32, 1),
        ("fast", torch.bfloat16, torch.bfloat16, 128),
        ("fp32", torch.float32, torch.float32, 1),
    ],
)
def test_maxima_and_sums_by_mode(standin, mode, maxima_dtype, sums_dtype, factor):
    tensors = inputs(dtype=torch.bfloat16)
    cost = standin.compiled_cost(lambda: attend(**tensors, mode=mode))
    _, maxima, inverse_sums, _ = (result.cpu() for result in standin.result)
    assert (maxima.dtype, inverse_sums.dtype) == (maxima_dtype, sums_dtype)
    _, plain_maxima, plain_sums = plain(**tensors)
    total = maxima.float().exp() / (inverse_sums.float() * factor)
    torch.testing.assert_close(total, plain_maxima.exp() * plain_sums, atol=0, rtol=0.02)
    assert (cost["graph_calls"], cost["eager_ops"]) == (1, 0)
    assert cost["flops"] == 4 * tensors["q"].numel() * 8


def test_without_requires_backward_there_are_no_sums(standin):
    _, maxima, inverse_sums, _ = attend(**inputs(8, 8), causal=True, sums=False)
    assert maxima.isnan().all()
    assert inverse_sums.isnan().all()


def grouped_heads(q, k, v):
    return attend(q.flatten(1, 2), k[:, :, 0], v[:, :, 0])


def by_token(tensor):
    """The same values, stored as [tokens, heads, head_size]."""
    return tensor.movedim(-2, 0).contiguous().movedim(0, -2)


MISUSES = {
    "grouped heads": (grouped_heads, "does not group heads"),
    "sliced keys": (lambda q, k, v: attend(q, k[..., :4, :], v[..., :4, :].clone()), "whole tensors"),
    "sliced values": (lambda q, k, v: attend(q, k[..., 4:, :].clone(), by_token(v)[..., 4:, :]), "whole tensors"),
    "boolean mask": (lambda q, k, v: attend(q, k, v, q.new_ones(1, 1, 1, 8, 8).bool()), "additive"),
    "mask of four axes": (lambda q, k, v: attend(q, k, v, q.new_ones(1, 1, 8, 8)), "as many axes"),
    "causal sums": (lambda q, k, v: attend(q, k, v, causal=True), "inexact: pass a mask"),
    "causal with a mask": (lambda q, k, v: attend(q, k, v, q.new_ones(1, 1, 1, 8, 8), causal=True), "not both"),
    "fp32 mode on float32": (lambda q, k, v: attend(q, k, v, mode="fp32"), "only for bfloat16"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_refusals(standin, misuse):
    function, message = MISUSES[misuse]
    with pytest.raises((TypeError, ValueError), match=message):
        function(**inputs(8, 8))


def test_whole_keys_may_be_stored_by_token(standin):
    q, k, v = inputs().values()
    assert_matches(attend(q, by_token(k), by_token(v)), plain(q, k, v))


def test_it_can_be_broken(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_BREAK", "sdpa")
    tensors = inputs()
    assert not torch.allclose(attend(**tensors)[0].cpu(), plain(**tensors)[0], atol=0.1)


def test_fused_sdpa_checks_its_softmax_mode(standin):
    def fused(dtype, mode):
        x = torch.ones(1, 1, 2, 4, dtype=dtype, device="hpu")
        return load_bridge().hpex.kernels.FusedSDPA.apply(x, x, x, None, 0.0, False, SCALE, mode, True)

    assert (fused(torch.bfloat16, "FP32") == 1).all()
    with pytest.raises(ValueError, match="only for bfloat16"):
        fused(torch.float16, "fp32")
    with pytest.raises(ValueError, match="softmax mode must be"):
        fused(torch.bfloat16, "quick")


def fused(q, k, v, mask=None, mode="None"):
    q, k, v = (each.flatten(1, 2) for each in (q, k, v))
    mask = None if mask is None else mask[0]
    return load_bridge().hpex.kernels.FusedSDPA.apply(q, k, v, mask, 0.0, False, SCALE, mode, True)


@pytest.mark.parametrize("mode", ["none", "fast", "fp32"])
def test_only_the_mode_fp32_keeps_large_scores_apart(standin, mode):
    tensors = inputs(dtype=torch.bfloat16)
    tensors["q"][..., 0] = 16
    tensors["k"][..., 0] = 128
    expected = plain(**tensors)[0]
    for out in (attend(**tensors, mode=mode)[0], fused(**tensors, mode=mode)):
        error = (out.cpu().view_as(expected) - expected).abs().max()
        assert (error < 0.02) == (mode == "fp32")


@pytest.mark.parametrize("call", [attend, fused])
def test_a_call_with_a_mask_keeps_a_score_for_each_head_query_and_key(standin, call):
    hpu = load_bridge().hpu
    tensors = inputs(256, 512)

    def peak(mask):
        hpu.reset_peak_memory_stats()
        call(**tensors, mask=mask)
        return hpu.max_memory_allocated() - hpu.memory_allocated()

    assert peak(tensors["q"].new_zeros(1, 1, 1, 1, 512)) == 4 * 6 * 256 * 512 > 20 * peak(None)


@pytest.mark.parametrize("call", [attend, fused])
def test_a_mask_of_two_to_the_29_is_refused(standin, call):
    tensors = inputs(1 << 14, 1 << 15)
    mask = tensors["q"].new_zeros(()).expand(1, 1, 1, 1 << 14, 1 << 15)
    with pytest.raises(ValueError, match="gives garbage"):
        call(**tensors, mask=mask)
