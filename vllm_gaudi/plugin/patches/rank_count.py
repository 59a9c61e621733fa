"""Counts logprob ranks without compiling.

Target: `batched_count_greater_than` in `vllm.v1.sample.ops.logprobs`, and its copy in `vllm.v1.sample.sampler`.
Reason: vLLM compiles it for dynamic shapes, which Gaudi's compiler rejects.
Versions: 0.26.0. In 0.35.0 both modules are gone.
Remove when: 0.26.0 is no longer supported.
"""

import importlib

from vllm_gaudi.ops.sampling import batched_count_greater_than
from vllm_gaudi.plugin.compat import installed

NAME = "batched_count_greater_than"


def apply() -> None:
    for module in map(importlib.import_module, installed.compiled_rank_count_modules):
        if not hasattr(module, NAME):
            raise AttributeError(f"{module.__name__} no longer has {NAME}")
        setattr(module, NAME, batched_count_greater_than)
