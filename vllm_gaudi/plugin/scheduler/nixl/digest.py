"""Names a prompt alike on every server."""

import hashlib

import numpy as np
from vllm.v1.request import Request


def prompt_digest(request: Request) -> str:
    """It covers what the prefix cache's hashes do. Those have a seed of their own in each process."""
    weights = request.lora_request and request.lora_request.lora_int_id  # which is a fingerprint
    media = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
    tokens = np.array(request.prompt_token_ids, np.int64)
    return hashlib.sha256(repr((weights, media, request.cache_salt)).encode() + tokens.tobytes()).hexdigest()
