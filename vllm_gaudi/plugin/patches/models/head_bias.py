"""Adds an output head's bias to its logits. vLLM 0.26.0 and 0.36.0 need it.

Some model classes, such as Phi-MoE's, load the bias and never pass it on. They also build one that a checkpoint need
not have, and leave it uninitialized.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_gaudi.plugin.patches.patch import patch


@patch("vllm.model_executor.layers.logits_processor:LogitsProcessor._apply_head")
def apply_with_own_bias(
    original: Callable[..., Tensor],
    processor: object,
    lm_head: ParallelLMHead,
    hidden_states: Tensor,
    embedding_bias: Tensor | None,
) -> Tensor:
    bias = getattr(lm_head, "bias", None) if embedding_bias is None else embedding_bias
    return original(processor, lm_head, hidden_states, bias)


@patch("vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead._register_bias")
def start_as_zeros(original: Callable[..., None], lm_head: ParallelLMHead) -> None:
    """Under transformers' code, 0.26.0 calls this while it loads, when the default device is the host again."""
    with torch.device(lm_head.get_parameter("weight").device):
        original(lm_head)
    lm_head.bias.data.zero_()
