"""This is a vLLM hardware plugin for Intel Gaudi.

These are its two entry points; importing this module loads nothing else.
"""


def register_platform() -> str | None:
    """Names the platform class, or gives None to leave the machine to vLLM's own accelerator."""
    from vllm_gaudi.plugin.platform.detect import should_serve

    if not should_serve():
        return None
    from vllm_gaudi.plugin.patches.log_filters import drop_untrue_lines

    drop_untrue_lines()
    return "vllm_gaudi.plugin.platform.platform.GaudiPlatform"


def register_layers() -> None:
    """Runs in every vLLM process, once the platform has been chosen."""
    from vllm_gaudi.plugin.platform.detect import is_serving

    if is_serving():
        from vllm_gaudi.plugin import compat, patches
        from vllm_gaudi.plugin.patches.patch import install
        from vllm_gaudi.plugin.quantization.names import register_intel_names

        compat.require_tested_version()
        install(patches)
        register_intel_names()
