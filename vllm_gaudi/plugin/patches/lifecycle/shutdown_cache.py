"""Keeps the engine from emptying the caches of torch's built-in accelerator as it shuts down.

Both versions do so on any platform but their own CPU. Emptying the device's cache raises on a card, and on a CPU
machine with a CUDA build of torch. Emptying the host's cache crashes the process on a card.
"""

from unittest import mock

from vllm.platforms import current_platform

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.engine.core:cleanup_dist_env_and_memory")
def clean_up(original: Original, *args: object, **kwargs: object) -> None:
    with mock.patch.object(current_platform, "is_cpu", return_value=True):
        original(*args, **kwargs)
