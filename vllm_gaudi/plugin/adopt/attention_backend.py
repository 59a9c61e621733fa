"""Defines the attention backend that vLLM builds a model with."""

from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from vllm_gaudi.errors import refuse_any, unsupported

_SERVED = (AttentionType.DECODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER)


class GaudiAttentionBackend(AttentionBackend):
    """vLLM builds an Attention layer only if it has a backend. The runner builds its own metadata and cache."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(*others: object) -> list[int | MultipleOf]:
        """Naming none gives layers with a window the same block size as the others."""
        return []

    @staticmethod
    def get_impl_cls() -> type["AttentionArguments"]:
        return AttentionArguments

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return AttentionMetadataBuilder


class AttentionArguments(AttentionImpl):
    """Keeps what the layer does not, and refuses what we cannot do while the model is built, before weights load."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        asked = {
            "ALiBi attention": alibi_slopes is not None,
            "this kind of attention in an encoder that has a decoder": attn_type not in _SERVED,
            **{f"attention with {name}": value is not None for name, value in others.items()},
        }
        refuse_any(asked)
        self.num_heads = num_heads
        self.head_size = head_size
        self.num_kv_heads = num_kv_heads
        self.scale = scale
        self.soft_cap = logits_soft_cap
        self.sinks = sinks

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        raise unsupported("models that call the attention backend directly")
