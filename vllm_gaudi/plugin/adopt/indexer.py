"""Takes the place of the indexer of vLLM's sparse attention, which scores in FP8 with a GPU's kernels.

This one only projects and rotates. `cache.sparse` scores and chooses, in the model's dtype, as transformers does.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig

from vllm_gaudi.cache.sparse.layer import IndexSpec, SparseAttention
from vllm_gaudi.plugin.compat import ON_0_26

_NORM_EPSILON = 1e-6


class Indexer(nn.Module):
    """Its layers have the names under which vLLM's loader looks for them."""

    packed_modules_mapping: ClassVar = {"wk_weights_proj": ["wk", "weights_proj"]}  # for adapters
    attention: SparseAttention  # its layer's, once that is adopted

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        query_rank: int,
        quant_config: QuantizationConfig | None,
        cache_config: CacheConfig,
        topk_indices_buffer: Tensor,
        prefix: str,
        **others: object,
    ) -> None:
        super().__init__()
        topk_indices_buffer.data = topk_indices_buffer.new_empty(0)  # where vLLM's own would keep its choices
        heads = self.heads = config.index_n_heads
        size = self.head_size = config.index_head_dim
        self.topk_tokens = config.index_topk
        self.rotary_size = config.qk_rope_head_dim

        def linear(name: str, inputs: int, outputs: int, quantized: QuantizationConfig | None) -> ReplicatedLinear:
            return ReplicatedLinear(inputs, outputs, bias=False, quant_config=quantized, prefix=f"{prefix}.{name}")

        self.wq_b = linear("wq_b", query_rank, heads * size, quant_config)
        self.k_norm = nn.LayerNorm(size, _NORM_EPSILON, dtype=torch.float32)
        if ON_0_26:  # whose loader joins the two, and widens the first
            name = f"{prefix}.wk_weights_proj"
            self.wk_weights_proj = MergedColumnParallelLinear(
                hidden_size, [size, heads], bias=False, disable_tp=True, prefix=name
            )
        else:
            self.wk = linear("wk", hidden_size, size, quant_config)
            self.weights_proj = linear("weights_proj", hidden_size, heads, None)

    @property
    def spec(self) -> IndexSpec:
        return IndexSpec(self.heads, self.head_size, self.topk_tokens)

    def forward(self, hidden_states: Tensor, query_latent: Tensor, positions: Tensor, rotary: nn.Module) -> None:
        if ON_0_26:
            key, weights = self.wk_weights_proj(hidden_states)[0].split((self.head_size, self.heads), dim=-1)
        else:
            key = self.wk(hidden_states)[0]
            weights = self.weights_proj(hidden_states)[0]
        query = self.wq_b(query_latent)[0].unflatten(1, (self.heads, -1))
        key = self.k_norm(key.float()).to(key.dtype)[:, None]
        size = self.rotary_size
        rotated_query, rotated_key = rotary(positions, query[..., :size], key[..., :size])
        query = torch.cat((rotated_query, query[..., size:]), dim=-1)
        key = torch.cat((rotated_key, key[..., size:]), dim=-1)
        self.attention.note_index(query, key, weights)
