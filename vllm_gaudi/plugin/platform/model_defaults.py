"""Takes back what vLLM has set for some kinds of model, with its own runner in mind."""

from typing import TYPE_CHECKING

from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat import ON_0_26, vllm_version
from vllm_gaudi.plugin.platform.images import turn_off_other_media

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def undo_defaults_for_gpus(config: "VllmConfig") -> None:
    model = config.model_config
    cache = config.cache_config
    attention = config.attention_config

    if attention.backend and attention.backend.name == "TRITON_ATTN" and len(vllm_version.head_sizes(model)) > 1:
        attention.backend = None

    turn_off_other_media(model)

    if model.is_hybrid:
        if not vllm_version.asks_for_state_blocks(config):  # which is refused
            cache.mamba_block_size = model.max_model_len
        if cache.enable_prefix_caching:
            logger.info("Prefix caching is off, since a state layer's state is kept only at the end of each request.")
        cache.enable_prefix_caching = False
        if ON_0_26:  # later versions derive it
            cache.mamba_cache_mode = "none"
