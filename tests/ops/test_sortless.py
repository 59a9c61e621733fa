"""The filters that need no sort, against the definitions of min-p, top-k and top-p in float64."""

import random

import numpy as np
import pytest
import torch

from tests.support.devices import needs_standin
from tests.support.sampling import Bench
from tests.support.toy import request
from vllm_gaudi.ops import sortless
from vllm_gaudi.sampling import filters

VOCABULARY = sortless.SMALLEST_VOCABULARY + 37


def plain_candidates(logits, temperature, min_p, top_k, top_p):
    order = np.argsort(-logits, kind="stable")
    ranked = logits[order].astype(np.float64)
    odds = np.exp((ranked - ranked[0]) / temperature)
    kept = (odds >= min_p) & (ranked >= ranked[top_k - 1]) & np.isfinite(ranked)
    odds *= kept
    if top_p < 1:
        kept &= odds.cumsum() - odds < top_p * odds.sum()
    return set(order[kept].tolist())


def random_logits(rng):
    logits = torch.randn(VOCABULARY) * rng.choice([0.01, 1, 4, 30])
    if rng.random() < 0.5:
        logits = logits.bfloat16().float()  # which has many ties
    if rng.random() < 0.2:
        logits[torch.rand(VOCABULARY) < rng.choice([0.5, 0.999])] = -torch.inf
    logits[-1] += rng.choice([0, 20])
    return logits


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("keep", [sortless.candidates_among_best, sortless.candidates_by_search])
def test_they_keep_what_the_definitions_do(device, keep, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    logits = torch.stack([random_logits(rng) for _ in range(40)])
    options = []
    for _ in logits:
        top_k = rng.choice([1, 20, sortless.MOST_TOP_K, VOCABULARY, VOCABULARY])
        has_top_p = top_k < VOCABULARY or keep is sortless.candidates_by_search
        top_p = rng.choice([1e-30, rng.random(), 0.9, 1]) if has_top_p else 1
        options.append((rng.choice([0.05, 1, 2]), rng.choice([0, 0, 0.07]), top_k, top_p))
    columns = torch.tensor(options).T[..., None].to(device.type)
    kept = keep(logits.to(device.type), *columns).cpu() & logits.isfinite()
    for row, own, (*others, top_p) in zip(logits.numpy(), kept, options, strict=True):
        # float32 sums cannot place the edge more closely.
        least, most = (plain_candidates(row, *others, top_p * (1 + error * (top_p < 1))) for error in (-2e-5, 2e-5))
        assert least <= set(own.nonzero().flatten().tolist()) <= most, (*others, top_p)


@needs_standin
@pytest.mark.parametrize(
    ("options", "rows", "way"),
    [
        ({"top_k": 20, "top_p": 0.9}, 3, "best"),
        ({"min_p": 0.1}, 3, "best"),
        ({"top_p": 0.9}, 3, "sort"),
        ({"top_p": 0.9}, 40, "search"),
        ({"top_k": 500, "top_p": 0.9}, 40, "sort"),
    ],
)
def test_a_seeded_request_gets_the_same_tokens_whichever_way_filters_it(card, cpu, monkeypatch, options, rows, way):
    torch.manual_seed(0)
    logits = 3 * torch.randn(rows, VOCABULARY).numpy()
    requests = [request(str(row), [1], temperature=1.0, seed=row, **options) for row in range(rows)]
    expected = Bench(cpu, VOCABULARY, requests, max_logprobs=1).tokens(logits)
    monkeypatch.setattr(filters, "_CANDIDATES", {way: filters._CANDIDATES[way]})
    assert Bench(card, VOCABULARY, requests, max_logprobs=1).tokens(logits) == expected
