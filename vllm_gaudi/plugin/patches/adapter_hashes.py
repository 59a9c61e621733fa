"""Keys cached blocks by their adapter's id, which `adapter_loading` has made a fingerprint of its weights.

Target: `kv_cache_utils._gen_lora_extra_hash_keys`.
Reason: vLLM keys them by name, so a name that is loaded again would read the blocks that its former weights made.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM's key changes with the weights.
"""

import functools
from typing import Any

from vllm.v1.core import kv_cache_utils

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original = kv_cache_utils._gen_lora_extra_hash_keys
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def extra_hash_keys(request: Any) -> list[Any]:
        adapter = request.lora_request
        return installed.hash_keys_with(original(request), adapter.lora_int_id) if adapter else []

    extra_hash_keys.gaudi_patch = True  # type: ignore[attr-defined]
    kv_cache_utils._gen_lora_extra_hash_keys = extra_hash_keys
