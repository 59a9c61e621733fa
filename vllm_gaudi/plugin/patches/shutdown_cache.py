"""Lets the engine shut down without an error.

Target: `cleanup_dist_env_and_memory`, as `vllm.v1.engine.core` calls it.
Reason: its last step empties the caches of torch's built-in accelerator, which raises on a card, and on a CPU machine
    with a CUDA build of torch.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM asks the platform to empty its caches.
"""

import functools
import traceback
from typing import Any

from vllm.v1.engine import core


def apply() -> None:
    original = core.cleanup_dist_env_and_memory
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def cleanup(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except (RuntimeError, AttributeError) as error:
            lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
            if not any("torch.accelerator.empty_" in line or "_host_emptyCache" in line for line in lines):
                raise

    cleanup.gaudi_patch = True  # type: ignore[attr-defined]
    core.cleanup_dist_env_and_memory = cleanup
