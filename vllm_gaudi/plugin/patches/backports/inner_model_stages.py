"""Lets Qwen3-VL run in a pipeline.

It builds its text model under a config that names no architecture, of which 0.26.0 asks again whether it can be cut.
"""

from collections.abc import Sequence

from vllm.config import ModelConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.model_executor.models.registry:_ModelRegistry.is_pp_supported_model")
def is_pp_supported_model(
    original: Original, registry: object, architectures: Sequence[str], model_config: ModelConfig
) -> bool:
    return not architectures or original(registry, architectures, model_config)
