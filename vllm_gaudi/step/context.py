"""What attention is told: once about its layer, and anew about each step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_gaudi.ops import AttentionRule
from vllm_gaudi.step.layout import Shape


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    rule: AttentionRule


class StepView:
    """The running step, set by the forward stage and read by every layer."""

    shape: Shape
    board: Tensor
    cursor: Tensor  # [1]: the first record after the tokens
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    tokens: Tensor  # a ruler
    blocks: Tensor | None  # a ruler, if attention is to be traced into the layer's graph

    def traced(self) -> tuple[Tensor | None, ...]:
        """The fields that a layer's graph reads."""
        return self.board, self.cursor, self.positions, self.slots, self.tokens, self.blocks
