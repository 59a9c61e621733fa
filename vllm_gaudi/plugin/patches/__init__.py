"""Changes to vLLM itself. Each module here is one patch that stands alone, so adding or dropping one touches no list.

A patch's docstring states its target, reason, vLLM versions and removal condition. Its `apply` may run twice, and
raises if the target has moved. Its test is tests/plugin/patches/test_<module>.py.
"""

import importlib
import pkgutil

from vllm_gaudi.plugin import compat


def apply_patches() -> None:
    compat.require_tested_version()
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").apply()
