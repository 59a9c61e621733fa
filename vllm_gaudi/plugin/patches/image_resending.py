"""Sends the engine each request's images, and keeps the cache of processed ones in the front end alone.

Target: `_get_cache_type`, of vLLM's multimodal caches.
Reason: by default the front end takes the engine to have each image that it has processed. One that came with a refused
    request never got there, so every later request with that image fails.
Versions: 0.26.0, 0.35.0.
Remove when: a refusal takes its images out of that cache.
"""

import functools
import pkgutil
from typing import Any

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    owner = pkgutil.resolve_name(installed.image_cache_chooser)
    original = vars(owner)["_get_cache_type"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def get_cache_type(*args: Any) -> str | None:
        return original(*args) and "processor_only"

    get_cache_type.gaudi_patch = True  # type: ignore[attr-defined]
    owner._get_cache_type = get_cache_type
