"""What Intel's bridge, habana-torch-plugin, offers on this machine."""

import importlib.metadata
import importlib.util


def bridge_installed() -> bool:
    return importlib.util.find_spec("habana_frameworks") is not None


def bridge_version() -> str | None:
    try:
        return importlib.metadata.version("habana-torch-plugin")
    except importlib.metadata.PackageNotFoundError:
        return None


def compile_options() -> dict[str, bool]:
    return {"force_static_compile": True}
