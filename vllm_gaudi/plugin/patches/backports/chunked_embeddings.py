"""Normalizes the embedding of a text that was embedded in chunks. vLLM 0.26.0 needs it.

It returns the mean of the chunks' unit vectors, which is shorter than 1.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from vllm_gaudi.plugin.patches.patch import patch


@patch("vllm.entrypoints.pooling.embed.io_processor:EmbedIOProcessor._post_process_chunked")
def normalize_the_mean(original: Callable[..., None], processor: object, context: Any) -> None:
    chunks = [result.outputs.data.float() for result in context.final_res_batch]
    original(processor, context)
    are_unit_vectors = all(abs(float(chunk.norm()) - 1) < 0.01 for chunk in chunks)
    if context.pooling_params.use_activation and are_unit_vectors:
        for result in context.final_res_batch:
            result.outputs.data = F.normalize(result.outputs.data, dim=-1)
