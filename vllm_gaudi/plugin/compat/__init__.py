"""Picks the module for the installed vLLM.

Elsewhere, only patches, scheduler rules and the indexer look at the version.
"""

from importlib import metadata
from typing import TypeAlias

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.compat.version import Version

TESTED = ("0.36.0", "0.26.0")  # the default first
VERSION = metadata.version("vllm").partition("+")[0]  # importing vLLM would load the platform, which imports this
# mypy is told this flag's value, and then checks only the code for the installed version.
ON_0_26 = VERSION == "0.26.0"

if ON_0_26:
    from vllm_gaudi.plugin.compat import v0_26 as _module
else:  # an untested version gets the newest module, which is enough to reach the refusal
    from vllm_gaudi.plugin.compat import v0_36 as _module

vllm_version: Version = _module.ThisVersion()
# It has the methods that only this version calls, to be mixed into our worker.
WorkerMethods: TypeAlias = _module.WorkerMethods


def require_tested_version() -> None:
    if VERSION not in TESTED:
        raise StartupError(
            f"vllm_gaudi is tested with vLLM {' and '.join(TESTED)}, but {VERSION} is installed. vLLM's worker "
            "interface changes between releases, so install one of those; `make install` builds the one that fits."
        )
