"""Attention to each row's clip, against torch's own, token by token."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speech.attention import CardCrossAttention, CpuCrossAttention
from vllm_gaudi.features.speech.layer import CrossLayer, CrossSpec
from vllm_gaudi.step.buckets import Buckets, Limits
from vllm_gaudi.step.context import running
from vllm_gaudi.step.types import FlatBatch, Run, Spans

ROWS = 80
STATES = 10
SPEC = CrossSpec(heads=2, head_size=8, scale=0.3, dtype=torch.float32)


def random_batch(generator):
    """It has up to three calls of decodes, and prompts of up to three tiles."""
    rows = generator.permutation(ROWS)
    decodes = rows[3 : 3 + generator.integers(ROWS - 3)]
    chunks = []
    tokens = len(decodes)
    for row in rows[: generator.integers(1, 4)]:
        chunks.append(Run(row, tokens, 0, generator.choice([2, 64, 65, 130])))
        tokens += chunks[-1].length
    return FlatBatch(Spans(decodes, decodes, decodes), chunks, tokens, 0)


@pytest.mark.parametrize("seed", range(6))
@torch.inference_mode()
def test_each_token_attends_to_its_own_rows_clip(device, seed):
    torch.manual_seed(seed)
    batch = random_batch(np.random.default_rng(seed))
    keys, values = torch.randn(2, ROWS, SPEC.heads, STATES, SPEC.head_size)
    queries = torch.randn(batch.num_tokens, SPEC.heads, SPEC.head_size)
    compiler = Compiler(device, enabled=False)
    layer = CrossLayer(SPEC, None)
    layer.keys = keys.to(device.type)
    layer.values = values.to(device.type)
    buckets = Buckets(Limits(max_tokens=512, max_rows=ROWS, max_length=448, block_size=16, gather_blocks=64))
    layer.opaque = CpuCrossAttention(SPEC) if device.type == "cpu" else CardCrossAttention(layer, buckets, compiler)

    layer.opaque.write(SimpleNamespace(batch=batch))
    layer.opaque.before_model(None)
    token_range = compiler.index_range(batch.num_tokens, "tokens")
    with running(SimpleNamespace(token_range=token_range, shape=SimpleNamespace(tokens=batch.num_tokens))):
        found = layer(queries.to(device.type)).cpu()

    rows = batch.rows()
    expected = F.scaled_dot_product_attention(queries[:, :, None], keys[rows], values[rows], scale=SPEC.scale)
    torch.testing.assert_close(found, expected.flatten(1))
