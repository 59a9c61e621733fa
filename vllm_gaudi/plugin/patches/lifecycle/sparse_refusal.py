"""Refuses sparse attention by name, before vLLM imports the model's class.

Some of those classes import a GPU's libraries, and both versions then say only that they could not inspect them.
"""

from vllm.config import ModelConfig

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.patches.patch import Original, patch

_SIGNS = ("index_topk", "index_topk_blocks", "sparse_attention_config")


@patch("vllm.model_executor.models.registry:_ModelRegistry.inspect_model_cls")
def inspect_model_cls(original: Original, registry: object, architectures: object, model_config: ModelConfig) -> object:
    text = model_config.hf_text_config
    refuse_any({"sparse attention": any(getattr(text, name, None) for name in _SIGNS)})
    return original(registry, architectures, model_config)
