import random

import pytest
import torch

from vllm_gaudi.ops import AttentionRule, two_way_attention
from vllm_gaudi.ops.two_way_attention import attend_in_segments

RULE = AttentionRule(scale=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_random_segments_match_plain_attention_within_each(device, dtype, seed, monkeypatch):
    """In turns: one segment, several, and several with a bound on their length. Both ways of padding the ends."""
    if seed >= 6:
        monkeypatch.setattr(two_way_attention, "MOST_PAIRS", 100)
    generator = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [generator.randint(1, 8) for _ in range(generator.randint(2, 6) if seed % 3 else 1)]
    ends = torch.tensor([0, *lengths]).cumsum(0).tolist()
    ends += [generator.choice((0, ends[-1]))] * (seed % 3)
    parts = torch.randn(3, 1, 48, 2, 8).to(dtype)
    on_device = (part.to(device.type) for part in (*parts, torch.tensor(ends, dtype=torch.int32)))
    actual = attend_in_segments(*on_device, 8 if seed % 3 == 2 else None, RULE, device.kernels.sdpa).cpu().float()

    own = parts[:, 0, : sum(lengths)].float().split(lengths, dim=1)
    expected = [
        torch.einsum("hqk,khd->qhd", (torch.einsum("qhd,khd->hqk", query, keys) * RULE.scale).softmax(-1), values)
        for query, keys, values in own
    ]
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(actual[0, : sum(lengths)], torch.cat(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("segments", [1, 3])
def test_the_largest_image_is_cut_into_calls_of_bounded_size(segments, monkeypatch):
    pairs = []

    def count(query, keys, *others):
        pairs.append(query.shape[1] * keys.shape[1])
        return query

    monkeypatch.setattr(two_way_attention, "attend_where", count)
    x = torch.empty(1, 65_536, 16, 80, device="meta")
    attend_in_segments(x, x, x, torch.empty(segments + 1, dtype=torch.int32, device="meta"), None, RULE, True)
    assert sum(pairs) == 65_536**2
    assert max(pairs) <= 1 << 26
