"""A card's prepare stage alone, for steps too large to run."""

from types import SimpleNamespace

import torch

from vllm_gaudi.cache.card import CardCache
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.kernels import Kernels
from vllm_gaudi.runner.prepare import Prepare
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.runner.tokens import PlainTokens
from vllm_gaudi.step.buckets import Buckets

PLAIN = AttentionRule(1.0)


class Planner(Cpu):
    """Offers slices and long lists, holds no contents, and keeps an upload at its used size."""

    type = "meta"

    def __init__(self):
        super().__init__()
        self.kernels = Kernels(sdpa_slices=True, in_place_decode=True, shared_prefix=True)

    def upload_padded(self, array, rows):
        return array


def planner(limits, rules=(PLAIN,), chosen=None, pages=None):
    """With `pages`, it has a pool of that size, whose blocks count as those of a real model."""
    sizes = (32, 8, 128) if pages else (1, 1, 1)
    layers = [LayerAttention(AttentionSpec(*sizes, torch.float32, rule)) for rule in rules]
    cache = CardCache(layers, Buckets(limits, chosen), Compiler(Planner(), enabled=False))
    if pages:
        cache.allocate(pages)
    prepare = Prepare(Rows(limits.max_rows, cache.parts), cache, PlainTokens(cache), cache.parts)
    return SimpleNamespace(cache=cache, buckets=cache.buckets, prepare=prepare)


def recipes_of(families):
    return {recipe for family in families for shape in family for recipe in shape.recipes()}
