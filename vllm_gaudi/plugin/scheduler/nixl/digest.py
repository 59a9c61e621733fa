"""Names a prompt alike on every server."""

import hashlib

import numpy as np
import torch
from vllm.v1.request import Request


def prompt_digest(request: Request) -> str:
    """It covers what the prefix cache's hashes do. Those have a seed of their own in each process."""
    weights = request.lora_request and request.lora_request.lora_int_id  # which is a fingerprint
    media = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
    digest = hashlib.sha256(repr((weights, media, request.cache_salt)).encode())
    digest.update(np.array(request.prompt_token_ids or (), np.int64).tobytes())
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.view(torch.uint8).numpy().data)
    return digest.hexdigest()
