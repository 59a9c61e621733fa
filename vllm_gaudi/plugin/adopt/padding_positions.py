"""Adopts embeddings that give the padding's id no position, as RoBERTa's do.

A text may hold that id, and vLLM counts it.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.adopt.adopter import Adopter
from vllm_gaudi.plugin.compat.settled import present

if TYPE_CHECKING:
    from vllm.model_executor.models.roberta import RobertaEmbedding


def _adopt(layer: "RobertaEmbedding", device: Device) -> None:
    from vllm.model_executor.models.bert import TOKEN_TYPE_SHIFT

    embed = layer.forward
    padding_id = present(layer.padding_idx)
    padding_ids = (padding_id, padding_id + (1 << TOKEN_TYPE_SHIFT))  # an id also holds its token's type

    def forward(input_ids: Tensor, position_ids: Tensor, inputs_embeds: Tensor | None = None) -> Tensor:
        is_padding = (input_ids == padding_ids[0]) | (input_ids == padding_ids[1])
        return embed(input_ids, _without_padding(position_ids, is_padding), inputs_embeds)

    layer.forward = forward


def _without_padding(positions: Tensor, is_padding: Tensor) -> Tensor:
    """Texts lie whole and side by side. The layer shifts positions, so that -1 is the padding's own."""
    counts = is_padding.int()
    earlier = counts.cumsum(0, dtype=torch.int32) - counts
    indexes = torch.arange(positions.shape[0], dtype=torch.int32, device=positions.device)
    text_starts = (indexes - positions.int()).clamp(min=0)
    earlier_in_text = earlier - earlier.index_select(0, text_starts)
    return torch.where(is_padding, -1, positions.int() - earlier_in_text)


PADDING_POSITIONS = Adopter(("vllm.model_executor.models.roberta.RobertaEmbedding",), _adopt)
