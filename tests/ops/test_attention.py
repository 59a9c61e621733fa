import random

import pytest
import torch

from tests.support.devices import needs_standin
from tests.support.toy import plain_attention
from vllm_gaudi.cache import rectangles
from vllm_gaudi.cache.block_table import BlockTable
from vllm_gaudi.ops import AttentionRule, BlockList, KVCache, paged_attention, prefill_attention
from vllm_gaudi.step.buckets import Limits
from vllm_gaudi.step.types import Run


class Scene:
    """Sequences over a random cache. Their tables may share blocks."""

    def __init__(self, seed, tables=None, heads=None, padding=None, dtype=torch.float32):
        self.dtype = dtype
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.size, kv_heads = rng.choice([1, 4, 16]), 1 if heads == 1 else rng.choice([1, 2, 3])
        self.heads = heads or kv_heads * rng.choice([1, 2, 4])
        self.cache = [self.normal(8 * self.size, kv_heads) for _ in range(2)]
        self.tables = tables or [rng.choices(range(8), k=rng.randint(1, 6)) for _ in range(rng.randint(1, 5))]
        self.lengths = [len(table) * self.size - rng.randrange(self.size) for table in self.tables]
        self.pad_to = sum(map(len, self.tables)) + (rng.randrange(4) if padding is None else padding)
        self.rule = AttentionRule(0.7, *(rng.choice([None, None, value]) for value in (5, 6, 1.5)))
        self.sinks = 4 * torch.randn(self.heads) if seed % 3 == 2 else None

    def normal(self, tokens, heads):
        """In float32, for the reference, but exact in the scene's dtype."""
        return torch.randn(tokens, heads, 8).to(self.dtype).float()

    def on(self, device):
        cache = KVCache(*(part.to(device, self.dtype) for part in self.cache), self.size)
        return cache, BlockList.join(self.tables, self.size, self.pad_to, device), self.rule

    def expected(self, owner, query):
        """For the last len(query) positions of one sequence."""
        length = self.lengths[owner]
        keys, values = (part.unflatten(0, (8, -1))[self.tables[owner]].flatten(0, 1)[:length] for part in self.cache)
        return plain_attention(query, keys, values, self.rule, length - len(query), self.sinks)

    def sinks_on(self, device):
        return None if self.sinks is None else self.sinks.to(device)


SCENES = [
    *({"seed": seed} for seed in range(25)),
    {"seed": 1, "tables": [[5]], "padding": 0},
    {"seed": 2, "tables": [[0], [0, 0]]},
    {"seed": 3, "tables": [[2]], "heads": 1, "padding": 0},
    {"seed": 4, "tables": [[1, 2, 3], [1, 2, 4], [1, 2]]},
    {"seed": 5, "tables": [[1, 2, 3, 4, 5, 6, 7] * 3, *[[1]] * 6], "padding": 0},
]


# Scores reach 8, where bfloat16 rounds them by 0.03.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.04, torch.float16: 0.004}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("arguments", SCENES)
def test_decode_matches_plain_attention(device, arguments, dtype):
    scene = Scene(**arguments, dtype=dtype)
    rows = len(scene.tables)
    query = scene.normal(rows + 2, scene.heads)
    positions = torch.tensor([*scene.lengths, 1, 1]) - 1
    expected = torch.cat([*(scene.expected(row, query[row, None]) for row in range(rows)), 0 * query[rows:]])
    inputs = (query.to(device.type, dtype), positions.to(device.type), *scene.on(device.type))
    actual = paged_attention(*inputs, sinks=scene.sinks_on(device.type))
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().float(), expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("arguments", SCENES)
@pytest.mark.parametrize("longest", [1, 3, 20])
def test_the_cpus_rectangles_match_plain_attention(arguments, longest, monkeypatch):
    monkeypatch.setattr(rectangles, "KEPT_MASK", 100)
    scene = Scene(**arguments)
    counts = [min(length, longest) for length in scene.lengths]
    block_table = BlockTable(Limits(2, len(counts), 30 * scene.size, scene.size, 2))
    runs = []
    for row, table in enumerate(scene.tables):
        block_table.extend(row, table)
        runs.append(Run(row, sum(counts[:row]), scene.lengths[row] - counts[row], counts[row]))
    laid_out = rectangles.rectangles(runs, scene.rule, block_table)
    for _ in range(2):  # as two layers would
        query = torch.randn(sum(counts), scene.heads, 8)
        actual = torch.full_like(query, torch.nan)
        for rectangle in laid_out:
            rectangle.attend(query, scene.cache, actual, scene.sinks)
        expected = torch.cat([scene.expected(row, part) for row, part in enumerate(query.split(counts))])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("arguments", SCENES)
def test_prefill_matches_plain_attention(device, arguments, dtype):
    scene = Scene(**arguments, dtype=dtype)
    queries = [scene.normal(min(length, 7), scene.heads) for length in scene.lengths]
    owners = [owner for owner, query in enumerate(queries) for _ in query]
    positions = [end - n for end, query in zip(scene.lengths, queries, strict=True) for n in range(len(query), 0, -1)]
    inputs = (
        torch.cat([*queries, queries[0][:1]]).to(dtype),
        torch.tensor([*positions, 0]),
        torch.tensor([*owners, -1]),
    )
    inputs = [x.to(device.type) for x in inputs]
    sinks = scene.sinks_on(device.type)
    actual = prefill_attention(*inputs, *scene.on(device.type), fused=device.kernels.sdpa, sinks=sinks).cpu()
    expected = torch.cat([scene.expected(owner, query) for owner, query in enumerate(queries)])
    torch.testing.assert_close(actual[:-1].float(), expected, atol=TOLERANCES[dtype], rtol=0)
    assert actual.isfinite().all()


def test_rows_that_are_all_padding_give_zeros(device):
    cache = KVCache(*(torch.ones(4, 1, 8).bfloat16().to(device.type) for _ in range(2)), block_size=4)
    blocks = BlockList.join([], 4, 3, device.type)
    query = torch.ones(2, 2, 8).bfloat16().to(device.type)
    positions = torch.zeros(2).long().to(device.type)
    assert not paged_attention(query, positions, cache, blocks, AttentionRule(1.0)).cpu().any()


@pytest.mark.parametrize("path", ["decode", "fused prompt", "plain prompt"])
def test_large_scores_keep_their_differences_in_bfloat16(device, path):
    scene = Scene(0, tables=[[1, 2, 3, 4, 5]], dtype=torch.bfloat16)
    scene.rule = AttentionRule(0.7, large_scores=True)
    query = scene.normal(1, scene.heads)
    query[..., 0] = 16
    scene.cache[0][..., 0] = 128
    inputs = (query.bfloat16().to(device.type), torch.tensor([scene.lengths[0] - 1]).to(device.type))
    if path == "decode":
        actual = paged_attention(*inputs, *scene.on(device.type))
    else:
        fused = path == "fused prompt" and device.kernels.sdpa
        actual = prefill_attention(*inputs, 0 * inputs[1], *scene.on(device.type), fused=fused)
    torch.testing.assert_close(actual.cpu().float(), scene.expected(0, query), atol=0.02, rtol=0)


@needs_standin
def test_a_list_that_is_too_long_for_one_gather_is_read_in_several(card):
    """Just over 512 MiB. One tensor is both keys and values, which halves what the test holds."""
    stored = torch.arange(3.0).repeat_interleave(1024)[:, None, None].expand(-1, 1, 256).contiguous().to("hpu")
    ids = torch.arange(513) % 3
    keys, _ = KVCache(stored, stored, 1024).gather(ids.to("hpu"))
    assert torch.equal(keys[:, -1, 0, -1].cpu(), ids.float())
