"""Changes to vLLM itself. A module's docstring says what vLLM does without it, and which versions need it."""

import importlib
import pkgutil

from vllm_gaudi.plugin import compat
from vllm_gaudi.plugin.patches.patch import install


def apply_patches() -> None:
    compat.require_tested_version()
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        module.apply() if hasattr(module, "apply") else install(module)
