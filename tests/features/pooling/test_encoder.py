"""A small encoder without vLLM, through the runner."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.toy import LIMITS, RULE, VOCABULARY, Layer, Toy, plan, request
from vllm_gaudi.cache.encoder.card import CardEncoder
from vllm_gaudi.cache.encoder.cpu import CpuEncoder
from vllm_gaudi.cache.encoder.layer import EncoderAttention, encoder_layers
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.pooling.config import PoolingConfig, Reduction
from vllm_gaudi.features.pooling.pooler import Pooler
from vllm_gaudi.model.regions import compile_regions
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.tokens import PlainTokens
from vllm_gaudi.runner.warmup import every_shape
from vllm_gaudi.step.buckets import Buckets

LONGEST = 3200  # more than one tile's queries
RULES = (RULE, replace(RULE, window=5))


class TwoWayLayer(Layer):
    def __init__(self, rule):
        super().__init__(rule)
        self.paged = self.two_way = EncoderAttention(self.paged.spec)

    def plain(self, x):
        query, keys, values = self.project(x)
        keys, values = (part.repeat_interleave(2, dim=1) for part in (keys, values))
        rule = self.two_way.spec.rule
        distances = (torch.arange(len(x))[:, None] - torch.arange(len(x))).abs()
        scores = torch.einsum("qhd,khd->hqk", query, keys) * rule.scale
        weights = scores.masked_fill(distances >= (rule.window or len(x)), -torch.inf).softmax(-1)
        return 2 * self.out(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))


def encoder():
    return Toy(layer=TwoWayLayer, rules=RULES, length=LONGEST)


@torch.inference_mode()
def runner_of(model, device, reduction):
    model = model.to(device.type)
    buckets = Buckets(replace(LIMITS, max_tokens=LONGEST + 300, max_length=LONGEST, max_rows=12))
    compiler = Compiler(device, enabled=False)
    layers = encoder_layers(model)
    cache = CardEncoder(layers, buckets, compiler) if device.compiles_per_shape else CpuEncoder(layers, buckets, device)
    config = PoolingConfig(VOCABULARY, reduction, lambda requests, states: states)
    regions = compile_regions(model, compiler, encoder_layers, buckets.most_tokens)
    return Runner(regions, cache, PlainTokens(cache), Pooler(config, buckets, compiler), (), compiler)


def embed(runner, texts):
    named = {str(number): text for number, text in enumerate(texts)}
    admitted = [request(name, text) for name, text in named.items()]
    runner.execute_model(plan(admitted, **{name: (0, len(text)) for name, text in named.items()}))
    result = runner.sample_tokens()()
    runner.execute_model(plan(released=list(named)))
    return [result.pooled[result.request_ids.index(name)][0] for name in named]


@pytest.mark.parametrize("reduction", Reduction)
def test_random_batches_match_each_text_by_itself_at_shapes_that_warm_up_has(device, reduction):
    runner = runner_of(encoder(), device, reduction)
    plain = encoder()
    generator = random.Random(reduction.value)
    batches = [
        [generator.choice((1, 2, generator.randint(3, 290))) for _ in range(generator.randint(1, 12))] for _ in range(6)
    ]
    for lengths in (*batches, [7, LONGEST - 100 * list(Reduction).index(reduction), 200]):
        texts = [generator.choices(range(VOCABULARY), k=length) for length in lengths]
        for text, vector in zip(texts, embed(runner, texts), strict=True):
            states = plain.plain_states(text)
            expected = {"first": states[0], "last": states[-1], "mean": states.mean(0)}[reduction.value]
            torch.testing.assert_close(vector, expected, atol=1e-3, rtol=0)
    warmed = {recipe for family in every_shape(runner) for shape in family for recipe in shape.recipes()}
    assert runner.monitor.recipes <= warmed


def test_an_overflow_changes_no_bit_of_a_neighbour(device):
    model = encoder()
    model.embed.weight[9] = torch.inf
    runner = runner_of(model, device, Reduction.MEAN)
    before, _, after = embed(runner, [[1, 2, 3], [4, 4], [5, 6]])
    beside, overflowed, behind = embed(runner, [[1, 2, 3], [4, 9], [5, 6]])
    assert not overflowed.isfinite().any()
    assert torch.equal(before, beside) and torch.equal(after, behind)
