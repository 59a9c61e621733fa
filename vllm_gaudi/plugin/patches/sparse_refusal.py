"""Refuses sparse attention by name, before vLLM imports the model's class.

Target: `ModelRegistry.inspect_model_cls`.
Reason: some of those classes import a GPU's libraries, and vLLM then says only that it could not inspect them.
Versions: 0.26.0, 0.35.0.
Remove when: sparse attention is served, or a platform is asked before the class is imported.
"""

import functools
from typing import Any

from vllm.model_executor.models.registry import _ModelRegistry

from vllm_gaudi.errors import refuse_any

_SIGNS = ("index_topk", "index_topk_blocks", "sparse_attention_config")


def apply() -> None:
    original = _ModelRegistry.inspect_model_cls
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def inspect_model_cls(self: Any, architectures: Any, model_config: Any) -> Any:
        text = model_config.hf_text_config
        refuse_any({"sparse attention": any(getattr(text, name, None) for name in _SIGNS)})
        return original(self, architectures, model_config)

    inspect_model_cls.gaudi_patch = True  # type: ignore[attr-defined]
    _ModelRegistry.inspect_model_cls = inspect_model_cls
