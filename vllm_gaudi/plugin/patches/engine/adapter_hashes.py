"""Keys cached blocks by their adapter's id, which `adapter_loading` has made a fingerprint of its weights.

Both versions key them by name, so a name that is loaded again would read the blocks that its former weights made.
"""

from vllm.v1.request import Request

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys")
def extra_hash_keys(original: Original, request: Request) -> list[object]:
    adapter = request.lora_request
    return vllm_version.hash_keys_with(original(request), adapter.lora_int_id) if adapter else []
