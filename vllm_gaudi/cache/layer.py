"""Defines attention as a decoder layer sees it.

Nothing here depends on which layer calls, so like layers share a graph.

In a decode step on a card, attention is traced into the layer's graph: one launch a layer. In a mixed step, or
where the decodes' lists are long, it hides behind one opaque op. The CPU, where a launch costs nothing, takes the
opaque op in every step.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from vllm_gaudi.cache.fp8_scales import Fp8Scales
from vllm_gaudi.cache.spec import AttentionSpec, GroupPlace, LayerWeights, join_extras
from vllm_gaudi.compile.compiler import share
from vllm_gaudi.ops import KVCache
from vllm_gaudi.ops.bounds import BOUND
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.ops.paged_attention import Reading, attend_decodes
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import BLOCKS, TOKENS, Layout, offset_after
from vllm_gaudi.step.opaque import Opaque


class LayerAttention:
    """Holds one layer's attention and its cache. A module takes part by holding one as its attribute `paged`."""

    # The cache sets these.
    cache: KVCache
    attention_type: int
    opaque: Opaque  # shared by all layers of this attention type
    layout: Layout
    product_limit: float | None = None  # see `Reading.fp8_limit`
    opaque_absorbs = False  # whether the opaque op takes a latent's queries as they are
    # With several cache groups, this is a tensor [1], so that the layers of all groups share a graph.
    attention_group: Tensor | None = None

    def __init__(
        self,
        spec: AttentionSpec,
        scales: Fp8Scales | None = None,
        sinks: Tensor | None = None,
        source: "LayerAttention | None" = None,
        expansion: Expansion | None = None,
    ) -> None:
        """With a `source`, it reads that earlier layer's cache and writes nothing."""
        assert spec.fp8 == (scales is not None) and spec.sinks == (sinks is not None)
        assert (spec.expanded_sizes is None) == (expansion is None)
        self.spec = spec
        self.scales = scales
        self.weights = LayerWeights(sinks, *expansion or ())
        share(*(weight for weight in self.weights if weight is not None))
        self.source = source
        self.writes = source is None

    def pass_through(self, channels: int) -> None:
        """Gives a latent so many more channels, which each head's key and value then have too, unchanged."""
        spec = self.spec
        expansion = self.weights.expansion()
        assert expansion is not None
        widened = expansion.passing_through(channels)
        share(*widened)
        self.weights = LayerWeights(self.weights.sinks, *widened)
        self._as_loaded = expansion  # views from now on, through which other weights can be loaded
        for loaded, whole in zip(expansion, widened, strict=True):
            with torch.inference_mode(loaded.is_inference()):
                loaded.data = whole[:, :-channels, :-channels]
        sizes = (spec.query_size + channels, spec.result_size + channels)
        self.spec = replace(spec, head_size=spec.head_size + channels, expanded_sizes=sizes)

    def block_bytes(self, block_size: int) -> int:
        return self.spec.block_bytes(block_size)

    def tensors(self) -> tuple[Tensor, ...]:
        """Gives all that it caches."""
        return self.cache.tensors()

    def use(self, tensors: list[Tensor], block_size: int) -> None:
        self.cache = KVCache.of(tensors, block_size, self.scales.limit if self.scales else BOUND)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes [tokens, heads * head_size] or [tokens, heads, head_size], and gives the former."""
        spec = self.spec
        scales = self.scales
        slot_mapping, place = self._locate()
        if self.writes:
            key = key.reshape(-1, spec.kv_heads, spec.head_size)
            value = value.reshape(-1, spec.kv_heads, spec.head_size)
            if scales is not None:
                key = key / scales.keys
                value = value / scales.values
            self.cache.write(slot_mapping, key, value)

        query = query.reshape(-1, spec.heads, spec.query_size)
        if scales is None:
            return self._attend(query, place).flatten(1)
        return scales.for_results(self._attend(scales.for_queries(query), place)).flatten(1)

    def _locate(self) -> tuple[Tensor, GroupPlace]:
        step = current_step()
        if self.attention_group is None:
            return step.slot_mapping, GroupPlace()
        tokens_offset = self.layout.read_group_offset(step.buffer, self.attention_group)
        records = step.token_range + tokens_offset
        slot_mapping = TOKENS.read(step.buffer, records).slot_mapping.long()
        return slot_mapping, GroupPlace(self.attention_group, tokens_offset, offset_after(records))

    def _attend(self, query: Tensor, place: GroupPlace) -> Tensor:
        step = current_step()
        weights = self.weights
        if step.block_ranges:
            return weights.projected(self._attend_decodes(weights.absorbed(query), place))
        stored = self.cache.tensors()
        extras = join_extras(weights, place)
        if self.opaque_absorbs:
            return self.opaque.call(query, stored, extras)
        return weights.projected(self.opaque.call(weights.absorbed(query), stored, extras))

    def _attend_decodes(self, query: Tensor, place: GroupPlace) -> Tensor:
        step = current_step()
        offset = step.record_offsets[self.attention_type] if place.record_offset is None else place.record_offset
        blocks = BLOCKS.read(step.buffer, step.block_ranges[self.attention_type] + offset)
        reading = Reading(step.lists_in_place, self.product_limit)
        scene = (self.cache, blocks, self.spec.rule, self.weights.sinks)
        return attend_decodes(query, step.positions, *scene, reading, step.decode_query_len).output


def attention_layers(module: nn.Module) -> list[LayerAttention]:
    held = (getattr(child, "paged", None) for child in module.modules())
    return [layer for layer in held if isinstance(layer, LayerAttention)]
