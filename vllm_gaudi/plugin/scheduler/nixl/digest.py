"""Names a prompt alike on every server."""

import hashlib

import numpy as np
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.request import Request


def prompt_digest(request: Request) -> str:
    """It covers what the prefix cache's hashes do, such as the adapter and images. Those have a seed of their own."""
    extra_keys, _ = generate_block_hash_extra_keys(request, 0, request.num_prompt_tokens, 0)
    tokens = np.array(request.prompt_token_ids, np.int64)
    return hashlib.sha256(repr(extra_keys).encode() + tokens.tobytes()).hexdigest()
