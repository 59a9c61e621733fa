"""Adds to vLLM's message on too small a cache the value that an operator from Intel's plugin may have meant."""

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_gaudi.errors import NoRoomError
from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.start_failure import lacks_room


@patch("vllm.v1.engine.core:EngineCore._initialize_kv_caches")
def initialize_kv_caches(original: Original, engine: EngineCore, config: VllmConfig) -> KVCacheConfig:
    try:
        return original(engine, config)
    except ValueError as error:
        from vllm_gaudi.plugin.worker.memory import advice_on_intels

        answers = engine.model_executor.collective_rpc("utilization_as_intels") if lacks_room(error) else []
        if not any(answers):
            raise
        raise NoRoomError(f"{error}{advice_on_intels(max(filter(None, answers)))}") from error
