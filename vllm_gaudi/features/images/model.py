"""Puts an image's embeddings in the place of its tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_gaudi.model.compiled import CompiledModel, Embedded

IMAGE_EMBEDDINGS = "image_embeddings"  # [tokens, hidden and any further levels]
IS_IMAGE = "is_image"  # [tokens]


class ModelWithImages(CompiledModel):
    def embed(self, ids: Tensor, inputs: Mapping[str, Tensor]) -> Embedded:
        is_image = inputs[IS_IMAGE]
        of_images = inputs[IMAGE_EMBEDDINGS]
        ids = torch.where(is_image, 0, ids)
        of_text = self.module.embed_input_ids(ids)
        hidden = of_text.shape[1]
        embeddings = torch.where(is_image[:, None], of_images[:, :hidden], of_text)
        levels = torch.where(is_image[:, None], of_images[:, hidden:], 0)
        return self.with_other_inputs(ids, embeddings, levels)
