"""Refuses each form of sparse attention but DeepSeek-V3.2's by name, before vLLM imports the model's class.

Some of those classes import a GPU's libraries, and both versions then say only that they could not inspect them.
"""

from collections.abc import Sequence

import vllm.envs
from vllm.config import ModelConfig

from vllm_gaudi.errors import refuse_any
from vllm_gaudi.plugin.patches.patch import Original, patch

_SIGNS = ("index_topk", "index_topk_blocks", "sparse_attention_config")
# Those that vLLM builds of DeepSeek-V2's layers, whose indexer we replace.
_SERVED = {"DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"}
_SERVED |= {"DeepSeekMTPModel", "DeepseekV32MTPModel"}


@patch("vllm.model_executor.models.registry:_ModelRegistry.inspect_model_cls")
def inspect_model_cls(
    original: Original, registry: object, architectures: Sequence[str], model_config: ModelConfig
) -> object:
    if any(getattr(model_config.hf_text_config, name, None) for name in _SIGNS):
        refuse_any(
            {
                "sparse attention of another form than DeepSeek-V3.2's": _SERVED.isdisjoint(architectures),
                "sparse attention in transformers' own code (--model-impl)": model_config.model_impl == "transformers",
                "sparse attention with VLLM_MLA_DISABLE": vllm.envs.VLLM_MLA_DISABLE,
            }
        )
    return original(registry, architectures, model_config)
