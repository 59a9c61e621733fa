"""Tells the scheduler how many snapshots of the state layers every rank has room for. Both versions need this."""

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.scheduler.snapshots import Snapshots


@patch("vllm.v1.engine.core:EngineCore._initialize_kv_caches")
def initialize_kv_caches(original: Original, engine: EngineCore, config: VllmConfig) -> KVCacheConfig:
    planned: KVCacheConfig = original(engine, config)
    if Snapshots.is_needed(config):
        vars(planned)["snapshot_count"] = min(engine.model_executor.collective_rpc("count_snapshots"))
    return planned
