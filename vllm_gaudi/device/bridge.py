"""Says what Intel's bridge, habana-torch-plugin, offers on this machine."""

import importlib.metadata
import importlib.util
from pathlib import Path

from vllm_gaudi.ops.kernels import writes_in_place


def bridge_installed() -> bool:
    return importlib.util.find_spec("habana_frameworks") is not None


def bridge_version() -> str | None:
    try:
        return importlib.metadata.version("habana-torch-plugin")
    except importlib.metadata.PackageNotFoundError:
        return None


def card_types() -> list[str]:
    """Asks the driver, since asking the bridge would claim a card."""
    return sorted({path.read_text().strip() for path in Path("/sys/class/accel").glob("*/device/device_type")})


def compile_options() -> dict[str, bool]:
    """Gives the options for hpu_backend.

    They win over the user's variables, and one that the bridge does not know is an error.
    """
    options = {
        "force_static_compile": True,
        "use_eager_fallback": True,  # or it rejects the opaque op
    }
    if _has_generic_reinplacer():
        options["use_generic_reinplacer"] = True  # or a mixed step copies the cache
        options["enable_synapse_input_reuse"] = False  # or the opaque op's result buffer is used as scratch
    return options


def old_software_warning() -> str | None:
    if _has_generic_reinplacer():
        return None
    return (
        f"habana-torch-plugin {bridge_version()} may copy a layer's whole KV cache to write to it, in each step that "
        "holds a prompt. Results are right, but slow, and need more memory. Upgrade to Gaudi software 1.24 or later."
    )


def _has_generic_reinplacer() -> bool:
    return writes_in_place(bridge_version() or "")
