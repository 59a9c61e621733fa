"""A small decoder in vLLM's style, without vLLM, and its plain reference."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from vllm_gaudi.cache.card import CardCache
from vllm_gaudi.cache.cpu import CpuCache
from vllm_gaudi.cache.layer import LayerAttention, attention_layers
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.images.model import ModelWithImages
from vllm_gaudi.features.images.placing import ImagePlacer
from vllm_gaudi.features.speculation.tokens import DraftTokens
from vllm_gaudi.features.speculation.verifier import Verifier
from vllm_gaudi.model.regions import compile_regions
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.tokens import PlainTokens
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.sampler import PlainSampler, logits_of
from vllm_gaudi.step.buckets import Buckets, Limits
from vllm_gaudi.step.options import Options
from vllm_gaudi.step.types import Request, StepPlan

VOCABULARY = 50
HEADS = 4
KV_HEADS = 2
HEAD_SIZE = 8
WIDTH = HEADS * HEAD_SIZE
RULE = AttentionRule(scale=0.5)
LIMITS = Limits(max_tokens=96, max_rows=4, max_length=200, block_size=16, gather_blocks=20)
CACHE_BLOCKS = 40


def plain_attention(query, keys, values, rule, first=0, sinks=None):
    """The textbook form, for queries at positions `first` and up. Each tensor is [tokens, heads, head_size]."""
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query, keys) * rule.scale
    if rule.soft_cap:
        scores = torch.tanh(scores / rule.soft_cap) * rule.soft_cap
    at, to = torch.arange(first, first + len(query))[:, None], torch.arange(len(keys))
    hidden = (
        (to > at) | (at - to >= (rule.window or 10**9)) | (at // (rule.chunk or 10**9) != to // (rule.chunk or 10**9))
    )
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(query), 1)), dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values)


class Layer(nn.Module):
    def __init__(self, rule=RULE):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.paged = LayerAttention(AttentionSpec(HEADS, KV_HEADS, HEAD_SIZE, torch.float32, rule))

    def project(self, x):
        return (3 * self.qkv(self.norm(x))).unflatten(1, (-1, HEAD_SIZE)).split((HEADS, KV_HEADS, KV_HEADS), dim=1)

    def forward(self, positions, hidden_states, residual):
        residual = hidden_states if residual is None else hidden_states + residual
        return 2 * self.out(self.paged(*self.project(residual))), residual

    def plain(self, x):
        return 2 * self.out(plain_attention(*self.project(x), self.paged.spec.rule).flatten(1))


class Toy(nn.Module):
    def __init__(self, depth=2, layer=Layer, rules=(RULE,), length=LIMITS.max_length):
        """The layers take the `rules` in turn."""
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
        self.layers = nn.ModuleList(layer(rules[index % len(rules)]) for index in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.requires_grad_(False)

    def in_dtype(self, dtype):
        for layer in self.layers:
            layer.paged.spec = replace(layer.paged.spec, dtype=dtype)
        return self.to(dtype)

    def embed_input_ids(self, ids):
        return self.embed(ids)

    def forward(self, input_ids, positions, intermediate_tensors, inputs_embeds):
        hidden, residual = inputs_embeds + self.places(positions), None
        for layer in self.layers:
            hidden, residual = layer(positions, hidden, residual)
        return self.norm(hidden + residual)

    def compute_logits(self, hidden):
        return 3 * self.head(hidden)

    def plain_logits(self, tokens):
        """[len(tokens), vocabulary], with no cache, padding or batching."""
        return self.compute_logits(self.plain_states(tokens))

    def plain_states(self, tokens):
        x = self.embed(torch.tensor(list(tokens))) + self.places(torch.arange(len(tokens)))
        for layer in self.layers:
            x = x + layer.plain(x)
        return self.norm(x)


@torch.inference_mode()
def toy_runner(
    device,
    compiled=False,
    model=None,
    limits=LIMITS,
    blocks=CACHE_BLOCKS,
    max_logprobs=5,
    verify=True,
    groups=(),
    drafting=None,
    images=None,
    parts=(),
    ladders=None,
    **thinking,
):
    """`drafting` is one of `toy_drafters`, and `images` is a pool."""
    model = (model or Toy()).to(device.type)
    layers = attention_layers(model)
    if drafting:
        limits = drafting.widen(limits)
        layers += drafting.attention_layers(device)
    buckets = Buckets(limits, ladders)
    compiler = Compiler(device, compiled, verify_replay=verify)
    state = RowState(state_layers(model), buckets, compiler) if state_layers(model) else None
    if device.compiles_per_shape:
        cache = CardCache(layers, buckets, compiler, groups, state)
    else:
        cache = CpuCache(layers, buckets, device, groups, state)
    cache.allocate(blocks)
    regions = compile_regions(model, compiler, attention_layers, buckets.most_tokens)
    config = SamplerConfig(model.head.out_features, max_logprobs, **thinking)
    parts = [*parts, ImagePlacer(images, two_way=True)] if images else parts
    logits_at = logits_of(model.compute_logits)
    if drafting:
        tokens = DraftTokens(cache)
        head = Verifier(logits_at, drafting.drafter(tokens.on_device, limits.max_length, compiler), config, compiler)
    else:
        tokens = PlainTokens(cache)
        head = PlainSampler(logits_at, tokens.on_device, buckets, config, compiler)
    if images:
        regions = ModelWithImages(**vars(regions))
    return Runner(regions, cache, tokens, head, parts, compiler)


@torch.inference_mode()
def forward_logits(runner, model, step):
    """Of each token of a step that is not sampled."""
    batch = runner.prepare(step)
    return model.compute_logits(runner.forward(batch).states[: batch.num_tokens]).float().cpu()


def request(name, tokens, prompt_length=None, **options):
    return Request(name, np.array(tokens), prompt_length or len(tokens), Options(**options))


def plan(admitted=(), blocks=None, released=(), **steps):
    """For one cache group. Each further keyword names a request, and gives its (start, count)."""
    starts, counts = ([step[i] for step in steps.values()] for i in (0, 1))
    by_group = {name: [ids] for name, ids in (blocks or {}).items()}
    return StepPlan(released, admitted, by_group, list(steps), starts, counts)
