"""Says which uses of vLLM's KV connectors are refused. Only offloading to the host's memory is served."""

import math
from typing import TYPE_CHECKING

import vllm.envs

from vllm_gaudi.errors import StartupError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

OFFLOADING = "OffloadingConnector"
_SERVED_KEYS = (
    "cpu_bytes_to_use",
    "eviction_policy",
    "max_tracker_size",
    "offload_prompt_only",
    "self_describing_kv_events",
    "store_threshold",
)
_SERVED_VALUES = {"spec_name": "CPUOffloadingSpec", "blocks_per_chunk": 1}


def unsupported_connectors(config: "VllmConfig") -> dict[str, object]:
    """vLLM turns --kv-offloading-size into a connector's config only later, and overwrites any other connector."""
    transfer = config.kv_transfer_config
    has_size = config.cache_config.kv_offloading_size is not None
    if transfer is None and not has_size:
        return {}
    connector = (transfer and transfer.kv_connector) or (OFFLOADING if has_size else None)
    if connector != OFFLOADING or (transfer and transfer.kv_connector_module_path):
        return {f"KV connectors other than vLLM's {OFFLOADING} (--kv-transfer-config)": True}
    _require_size(config)
    parallel = config.parallel_config
    beside = {
        "--kv-offloading-backend lmcache": config.cache_config.kv_offloading_backend != "native",
        "VLLM_USE_SIMPLE_KV_OFFLOAD": vllm.envs.VLLM_USE_SIMPLE_KV_OFFLOAD,
        "state layers": config.model_config.is_hybrid,
        "pooling": config.model_config.runner_type == "pooling",
        "pipeline parallel": parallel.pipeline_parallel_size > 1,
        # Each rank's own scheduler would hear of a finished copy in another step.
        "an external launcher": parallel.distributed_executor_backend == "external_launcher",
        **(_unserved_settings(transfer) if transfer else {}),
    }
    return {f"offloading the KV cache with {feature}": asked for feature, asked in beside.items()}


def _require_size(config: "VllmConfig") -> None:
    size = config.cache_config.kv_offloading_size
    if size is None and config.kv_transfer_config:
        size = config.kv_transfer_config.kv_connector_extra_config.get("cpu_bytes_to_use")
    if isinstance(size, str) and size.isdecimal():
        size = int(size)
    if not (isinstance(size, int | float) and 0 < size < math.inf):
        raise StartupError(
            "Offloading needs a positive size: --kv-offloading-size in GiB, or cpu_bytes_to_use in "
            f"kv_connector_extra_config. It is {size!r}."
        )


def _unserved_settings(transfer: "KVTransferConfig") -> dict[str, object]:
    asked: dict[str, object] = {
        f"{name} in --kv-transfer-config": getattr(transfer, name, False)
        for name in ("enable_kv_checksum", "enable_permute_local_kv")
    }
    for key, value in transfer.kv_connector_extra_config.items():
        is_served = key in _SERVED_KEYS or (key, value) in _SERVED_VALUES.items()
        asked[f"{key} = {value!r} in kv_connector_extra_config"] = not is_served
    return asked
