"""Defines static-shape building blocks for LLM servers on Gaudi. They need torch alone; see docs/ops.md."""

from vllm_gaudi.ops.cache import BlockList, KVCache
from vllm_gaudi.ops.gating import Gating, Routing, select_gating
from vllm_gaudi.ops.kernels import Kernels, kernels_for
from vllm_gaudi.ops.moe import Experts, mixture_of_experts
from vllm_gaudi.ops.norm import rms_norm
from vllm_gaudi.ops.paged_attention import paged_attention
from vllm_gaudi.ops.prefill_attention import prefill_attention
from vllm_gaudi.ops.rotary import rotary
from vllm_gaudi.ops.rule import AttentionRule

__all__ = [
    "AttentionRule",
    "BlockList",
    "Experts",
    "Gating",
    "KVCache",
    "Kernels",
    "Routing",
    "kernels_for",
    "mixture_of_experts",
    "paged_attention",
    "prefill_attention",
    "rms_norm",
    "rotary",
    "select_gating",
]
