"""Whatever the buckets, each query is in one call that warm-up has compiled, and that holds its whole context."""

import random
from itertools import islice

import numpy as np
import pytest
import torch

from vllm_gaudi.cache.sparse.calls import SparseCalls
from vllm_gaudi.cache.sparse.layer import IndexSpec
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.step.buckets import Buckets, Ladders, Limits
from vllm_gaudi.step.types import Run, Spans

SPEC = AttentionSpec(8, 1, 576, torch.bfloat16, AttentionRule(1.0), latent=True)
ROWS = 64


@pytest.mark.parametrize("context", [(), (16, 256, 1024)])
@pytest.mark.parametrize("seed", range(10))
def test_calls_cover_their_queries(seed, context):
    rng = random.Random(seed)
    length = rng.choice([1500, 40_000, 131_072])
    limits = Limits(4096, ROWS, length, 128, gather_blocks=rng.choice([300, 30_000]), drafts=rng.choice([0, 3]))
    calls = SparseCalls(SPEC, IndexSpec(32, 128, 2048), Buckets(limits, Ladders(context=context)))
    compiled = {call for family in calls.families() for call in family}
    lasts = np.array([rng.randrange(min(length, rng.choice([300, 3500, length]))) for _ in range(ROWS)])
    chunk = Run(0, ROWS, rng.randrange(length - 1400), rng.randint(1, 1400))
    starts = np.arange(ROWS) * limits.blocks_per_request

    of_decodes = list(islice(calls.of_decodes(Spans(np.arange(ROWS), lasts, lasts), 1, starts), ROWS + 1))
    positions = [*lasts, *range(chunk.start, chunk.end)]
    covered = []
    for call, (readers, tables) in (*of_decodes, *calls.of_chunk(chunk, 0)):
        assert call in compiled
        assert len(readers.first_tokens)
        for first, count, blocks in np.broadcast(*readers, tables.lengths):
            assert positions[first + count - 1] // 128 < blocks <= call.blocks
            covered += range(first, first + count)
    assert sorted(covered) == list(range(len(positions)))
