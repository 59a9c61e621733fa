"""Asks vLLM's planner for the cache groups before it is asked by the engine, since the step buffer depends on them."""

from collections.abc import Mapping, Sequence

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.adopt.attention import CachedLayer
from vllm_gaudi.plugin.compat import VERSION, vllm_version
from vllm_gaudi.plugin.platform.connectors import NIXL, connector_of

_KEPT = "Layers with a window keep all their blocks"


def plan_groups(layers: Mapping[str, CachedLayer], config: VllmConfig) -> list[CacheGroup]:
    """`layers` are those that keep a cache, by name. Windows free their blocks only as groups of their own."""
    windowed = [layer for layer in layers.values() if getattr(layer, "sliding_window", None)]
    if windowed and (groups := _groups_that_free_blocks(layers, config)):
        return groups
    for layer in windowed:
        layer.sliding_window = None  # so that vLLM plans one block table
    return [CacheGroup([layer.paged for layer in layers.values()])]


def _groups_that_free_blocks(layers: Mapping[str, CachedLayer], config: VllmConfig) -> list[CacheGroup]:
    cache = config.cache_config
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        return []
    if config.speculative_config or config.parallel_config.pipeline_parallel_size > 1 or connector_of(config) == NIXL:
        logger.info("%s: speculation, pipelines and NIXL need one block table.", _KEPT)
        return []
    if config.model_config.is_hybrid and cache.enable_prefix_caching:
        logger.info("%s: a prefix cache for state layers needs one block table.", _KEPT)
        return []
    if cache.num_gpu_blocks_override is not None:
        logger.info("%s: --num-gpu-blocks-override counts blocks of all layers. Use --kv-cache-memory-bytes.", _KEPT)
        return []
    if len({layer.paged.spec.cache_dtype for layer in layers.values()}) > 1:
        logger.info("%s: only some layers have their cache in FP8.", _KEPT)
        return []
    planned = vllm_version.cache_groups(config, layers)
    if not planned:
        logger.info("%s: vLLM %s cannot group these for us.", _KEPT, VERSION)
    return [
        CacheGroup([layers[name].paged for name in names], page_tokens // cache.block_size)
        for names, page_tokens in planned
    ]


def require_same_groups(
    groups: Sequence[CacheGroup], layers: Mapping[str, CachedLayer], planned: KVCacheConfig
) -> None:
    ours = [set(group.layers) for group in groups]
    if ours != [{layers[name].paged for name in group.layer_names} for group in planned.kv_cache_groups]:
        raise RuntimeError("vLLM has planned other cache groups than it told the worker. Please report this.")
