"""Counts the workers that share this machine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_REPLICAS = "vllm_gaudi_local_replicas"


def note_local_replicas(config: "VllmConfig") -> None:
    """vLLM tells each replica of a dense model that it is the only one, before its workers start."""
    replicas = config.parallel_config.data_parallel_size_local
    if replicas > 1 and isinstance(config.additional_config, dict):
        config.additional_config = {**config.additional_config, _REPLICAS: replicas}


def local_workers(config: "VllmConfig") -> int:
    further = config.additional_config if isinstance(config.additional_config, dict) else {}
    replicas = further.get(_REPLICAS, config.parallel_config.data_parallel_size_local)
    return max(1, config.parallel_config.local_world_size * replicas)
