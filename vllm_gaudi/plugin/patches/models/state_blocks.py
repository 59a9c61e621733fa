"""Keeps vLLM from preparing blocks of state, which our runner has no use for.

With a prefix cache, both versions would give them a size, and refuse options under which a chunk cannot end with one.
"""

import copy

from vllm.config import VllmConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.model_executor.models.config:MambaModelConfig.verify_and_update_config")
def verify_and_update_config(original: Original, cls: type, config: VllmConfig) -> None:
    fields = vars(config.cache_config)
    if "mamba_cache_mode" in fields:  # later versions derive it
        fields["mamba_cache_mode"] = "none"


@patch("vllm.config:VllmConfig.validate_block_size")
def validate_block_size(original: Original, config: VllmConfig) -> None:
    with_any_chunks = copy.copy(config)
    with_any_chunks.scheduler_config = copy.copy(config.scheduler_config)
    with_any_chunks.scheduler_config.disable_chunked_mm_input = False
    original(with_any_chunks)
