"""Keeps vLLM from preparing blocks of state, which our runner has no use for.

With a prefix cache, both versions would give them a size, and 0.26.0 would refuse to serve without chunked prefill.
"""

from vllm.config import VllmConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.model_executor.models.config:MambaModelConfig.verify_and_update_config")
def verify_and_update_config(original: Original, cls: type, config: VllmConfig) -> None:
    cache = config.cache_config
    if cache.mamba_block_size is None:  # any other is refused
        cache.mamba_block_size = config.model_config.max_model_len
    if "mamba_cache_mode" in vars(cache):  # later versions derive it
        vars(cache)["mamba_cache_mode"] = "none"
