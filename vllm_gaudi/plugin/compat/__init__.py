"""Picks the module for the installed vLLM. Elsewhere, only patches and scheduler rules look at the version."""

from importlib import metadata

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.compat.v0_26 import V0_26
from vllm_gaudi.plugin.compat.v0_36 import V0_36
from vllm_gaudi.plugin.compat.version import Version

TESTED: tuple[Version, ...] = (V0_26(), V0_36())  # the default first
VERSION = metadata.version("vllm").partition("+")[0]  # importing vLLM would load the platform, which imports this

# An untested version gets the newest module, which is enough to reach the refusal.
vllm_version = next((version for version in TESTED if version.number == VERSION), TESTED[-1])


def require_tested_version() -> None:
    numbers = [version.number for version in TESTED]
    if VERSION not in numbers:
        raise StartupError(
            f"vllm_gaudi is tested with vLLM {' and '.join(numbers)}, but {VERSION} is installed. vLLM's worker "
            f"interface changes between releases, so install one of those; `make install` builds {numbers[0]}."
        )
