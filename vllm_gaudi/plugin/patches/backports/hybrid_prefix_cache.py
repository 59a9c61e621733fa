"""Turns the prefix cache on by default for models with state layers, as it is for others."""

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.engine.arg_utils:EngineArgs._set_default_chunked_prefill_and_prefix_caching_args")
def set_defaults(original: Original, arguments: EngineArgs, model_config: ModelConfig) -> None:
    if arguments.enable_prefix_caching is None and model_config.is_hybrid:
        arguments.enable_prefix_caching = model_config.is_prefix_caching_supported
    original(arguments, model_config)
