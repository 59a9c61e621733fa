"""Sends the engine each request's images, and keeps the cache of processed ones in the front end alone.

In both versions the front end takes the engine to have each image that it has processed. One that came with a refused
request never got there, so every later request with that image fails.
"""

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch(vllm_version.image_cache_chooser)
def get_cache_type(original: Original, *args: object) -> str | None:
    return original(*args) and "processor_only"
