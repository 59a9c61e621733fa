"""Implements multi-head latent attention. The cache keeps each token's latent, and never its keys and values.

`ops.latent` has the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear

from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.sparse.layer import SparseAttention
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.features.lora.latent import IdleChannels, LatentLowRank
from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.ops.latent import Expansion
from vllm_gaudi.plugin.adopt.adopter import Adopter, type_name
from vllm_gaudi.plugin.adopt.attention import cached_layer, with_cache_type
from vllm_gaudi.plugin.adopt.attention_backend import GaudiAttentionBackend
from vllm_gaudi.plugin.adopt.indexer import Indexer
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES
from vllm_gaudi.plugin.quantization.cache_scales import LatentScales
from vllm_gaudi.plugin.quantization.linear import QuantizedLinear


class _WithoutStreams:
    def record_logical_topk_ready(self) -> None:
        """On a GPU, attention's stream waits for this event. Here all work is in one order."""


class LatentAttention(nn.Module, AttentionLayerBase):
    """It is the child of vLLM's wrapper, which projects, norms and rotates."""

    paged: LayerAttention
    low_rank: LatentLowRank | IdleChannels | None = None

    def __init__(
        self,
        *,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        kv_lora_rank: int,
        kv_b_proj: ColumnParallelLinear,
        cache_config: CacheConfig,
        prefix: str,
        use_sparse: bool,
        indexer: nn.Module | None = None,
        non_causal_multi_token_decode: bool = False,
        **others: object,
    ) -> None:
        super().__init__()
        refuse_any(
            {
                f"sparse attention by a {type(indexer).__name__}": not isinstance(indexer, Indexer | None),
                "attention that is not causal": non_causal_multi_token_decode,
            }
        )
        self._is_sparse = use_sparse
        self._indexers = (indexer,) if isinstance(indexer, Indexer) else ()  # the wrapper's child, as below
        if use_sparse:
            vars(self)["impl"] = _WithoutStreams()
        self.layer_name = prefix
        self.kv_cache_dtype = cache_config.cache_dtype
        self.head_size = qk_nope_head_dim + qk_rope_head_dim
        self.expanded_rows = (qk_nope_head_dim, v_head_dim)  # of a head's key and value
        dtype = torch.get_default_dtype()
        self.spec = AttentionSpec(
            num_heads,
            1,
            kv_lora_rank + qk_rope_head_dim,
            dtype,
            AttentionRule(float(scale)),
            latent=True,
            expanded_sizes=(self.head_size, v_head_dim),
        )
        self._expansion = (kv_b_proj,)  # in a tuple, since it is the wrapper's child and must not be ours too
        if isinstance(kv_b_proj.quant_method, QuantizedLinear):
            kv_b_proj.quant_method.load_unpacked()

    @property
    def expanding(self) -> ColumnParallelLinear:
        return self._expansion[0]

    def take_weights(self, device: Device) -> None:
        weight = self.expanding.get_parameter("weight")
        by_head = weight.data.unflatten(0, (self.spec.heads, -1))
        matrices = [part.clone(memory_format=torch.contiguous_format) for part in by_head.split(self.expanded_rows, 1)]
        weight.data = by_head.new_empty(0)
        expansion = Expansion(*matrices)
        if not self._is_sparse:
            self.paged = cached_layer(self, self.spec, device, expansion=expansion)
            return
        index_spec = self._indexers[0].spec if self._indexers else None
        self.paged = SparseAttention(*with_cache_type(self, self.spec, device), expansion, index_spec)
        for indexer in self._indexers:
            indexer.attention = self.paged

    def take_low_rank(self, low_rank: LatentLowRank | IdleChannels) -> None:
        self.low_rank = low_rank
        self.paged.pass_through(low_rank.rank)

    def forward(self, query: Tensor, latent: Tensor, rotary_key: Tensor, **others: object) -> Tensor:
        """Takes [tokens, heads, size], [tokens, latent] and [tokens, 1, rotary size], and gives all heads' values."""
        if self.low_rank is not None:
            query = self.low_rank.widen_query(query)
            latent = self.low_rank.widen_latent(latent)
        key = torch.cat((latent, rotary_key.flatten(1)), dim=-1)
        attended = self.paged(query, key, key)
        return attended if self.low_rank is None else self.low_rank.narrow_result(attended)

    def get_attn_backend(self) -> type:
        return GaudiAttentionBackend

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> Any:
        """vLLM's versions ask under two names. An indexer's keys count as a part of the latent."""
        dtype = self.paged.spec.cache_dtype
        size = self.paged.block_bytes(1) // dtype.itemsize
        return vllm_version.describe_latent_cache(vllm_config.cache_config.block_size, size, dtype)

    get_kv_cache_config = get_kv_cache_spec


def expect_cache_scales(model: nn.Module, new_scales: Callable[[], LatentScales]) -> None:
    """Gives a checkpoint's scales a place to load into.

    By their names, vLLM sends them to one of two, or drops them.
    """
    for owner in list(model.modules()):
        for wrapper in list(owner.children()):
            layer = getattr(wrapper, "mla_attn", None)
            if isinstance(layer, LatentAttention) and layer.kv_cache_dtype in FP8_CACHES:
                owner.attn = nn.Module()  # where ordinary attention would be
                scales = new_scales()
                for place in (layer, owner.attn):
                    vars(place)["quant_method"] = scales
                    with next(owner.parameters()).device:  # or vLLM would move them there, which a plan cannot
                        scales.create_weights(place)


def register_latent(is_sparse: bool) -> None:
    """It must be called before the model is built. The child is not pluggable, and vLLM's own needs FlashAttention."""
    mla.MLAAttention = LatentAttention  # type: ignore[misc, assignment]
    if is_sparse:
        from vllm.model_executor.models import deepseek_v2

        deepseek_v2.Indexer = Indexer  # type: ignore[misc, assignment]


LATENT = Adopter((type_name(LatentAttention),), LatentAttention.take_weights)
