"""What a rank reads of another server's ranks, against a plain split of the same heads."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.features.transfer.mover import BlockMover
from vllm_gaudi.features.transfer.remote.page_layout import layout_of, runs_to_read

PAGES = 3
SLOTS = 4


def rank_of(whole, rank, ranks):
    """Splits the heads as vLLM does: evenly, or with each on several ranks."""
    pool = []
    for tensor in whole:
        heads = tensor.shape[1]
        pool.append(tensor.narrow(1, rank * heads // ranks, max(1, heads // ranks)).contiguous())
    cache = SimpleNamespace(pool=pool, pages=PAGES, groups=(), block_tables=[SimpleNamespace(page_places=None)])
    mover = BlockMover(cache, Compiler(Cpu()))
    return SimpleNamespace(layout=layout_of(cache, mover.strips), rows=mover.take(range(PAGES))())


@pytest.mark.parametrize("seed", range(40))
def test_each_rank_finds_its_own_heads(seed):
    rng = random.Random(seed)
    kinds = [(rng.choice([1, 2, 4, 8, 16]), rng.choice([2, 6]), rng.choice([torch.float32, torch.bfloat16]))]
    kinds += [(rng.choice([1, 2, 8]), 4, kinds[0][2]), (kinds[0][0], 2, torch.bfloat16)]
    whole = [torch.randn(PAGES * SLOTS, heads, size).to(dtype) for heads, size, dtype in rng.choices(kinds, k=6)]
    their_ranks, our_ranks = rng.choices([1, 2, 4, 8], k=2)
    theirs = [rank_of(whole, rank, their_ranks) for rank in range(their_ranks)]
    for rank in range(our_ranks):
        ours = rank_of(whole, rank, our_ranks)
        read = [np.zeros_like(rows) for rows in ours.rows]
        for run in runs_to_read(ours.layout, rank, our_ranks, [each.layout for each in theirs]):
            source = theirs[run.their_rank].rows[run.their_strip][:, run.their_offset :]
            read[run.our_strip][:, run.our_offset :][:, : run.length] = source[:, : run.length]
        assert all(map(np.array_equal, read, ours.rows))


def test_like_layers_are_one_read_for_each_page():
    whole = [torch.randn(PAGES * SLOTS, 8, 4) for _ in range(6)]
    (run,) = runs_to_read(rank_of(whole, 1, 4).layout, 1, 4, [rank_of(whole, 0, 1).layout])
    assert run.length == 6 * 2 * SLOTS * 4 * 4


def test_other_types_sizes_and_scales_are_named():
    tensor = torch.randn(PAGES * SLOTS, 2, 4)
    ours = rank_of([tensor], 0, 1).layout
    scaled = ours._replace(spots=[ours.spots[0]._replace(scales=[1.0, 448 / 240])])
    for theirs, message in (
        (rank_of([tensor.half()], 0, 1).layout, "float16"),
        (rank_of([tensor[..., :2]], 0, 1).layout, "4 x 2"),
        (rank_of([tensor, tensor], 0, 1).layout, "2 tensors"),
        (scaled, "other scales"),
    ):
        with pytest.raises(ValueError, match=message):
            runs_to_read(ours, 0, 1, [theirs])
