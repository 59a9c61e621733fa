"""Compiles each grammar with the library that validated it.

The engine keeps the library of its first request for all later ones. Another library then fails on a grammar that it
never validated, or silently drops the parts that it does not know.
"""

import copy

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.structured_output:StructuredOutputManager.grammar_init")
def grammar_init(original: Original, manager: StructuredOutputManager, request: Request) -> None:
    if request.structured_output_request is None:
        return
    library = present(present(request.sampling_params).structured_outputs)._backend
    managers = vars(manager).setdefault("gaudi_managers", {})
    if library not in managers:
        managers[library] = copy.copy(manager)  # it shares the threads that compile
        managers[library].backend = None
    original(managers[library], request)
    manager.backend = manager.backend or managers[library].backend  # any one can allocate the step's bitmask
