"""Compiles each grammar with the library that validated it.

Target: `StructuredOutputManager.grammar_init`.
Reason: the engine keeps the library of its first request for all later ones. Another library then fails on a grammar
    that it never validated, or silently drops the parts that it does not know.
Versions: 0.26.0. 0.35.0 keeps one backend for each library.
Remove when: 0.26.0 is no longer supported.
"""

import copy
import functools
from typing import Any

from vllm.v1.structured_output import StructuredOutputManager

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original = vars(StructuredOutputManager)["grammar_init"]
    if not installed.has_one_grammar_backend or getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def grammar_init(self: Any, request: Any) -> None:
        if request.structured_output_request is None:
            return
        library = request.sampling_params.structured_outputs._backend
        managers = vars(self).setdefault("gaudi_managers", {})
        if library not in managers:
            managers[library] = copy.copy(self)  # it shares the threads that compile
            managers[library].backend = None
        original(managers[library], request)
        self.backend = self.backend or managers[library].backend  # any one can allocate the step's bitmask

    grammar_init.gaudi_patch = True  # type: ignore[attr-defined]
    StructuredOutputManager.grammar_init = grammar_init
