"""Says which of vLLM's KV connectors a server has, and which uses of them are refused."""

import importlib.util
import math
from typing import TYPE_CHECKING

import vllm.envs

from vllm_gaudi.errors import StartupError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

OFFLOADING = "OffloadingConnector"
NIXL = "NixlConnector"
NIXL_NAMES = (NIXL, "NixlPullConnector")
_OFFLOADING_KEYS = (
    "cpu_bytes_to_use",
    "eviction_policy",
    "max_tracker_size",
    "offload_prompt_only",
    "self_describing_kv_events",
    "store_threshold",
)
_OFFLOADING_VALUES = {"spec_name": "CPUOffloadingSpec", "blocks_per_chunk": 1}
_NIXL_KEYS = ("enforce_handshake_compat", "kv_lease_duration")
_NIXL_VALUES = {"backends": ["UCX"], "bidirectional_kv_xfer": False, "transfer_mode": "pull"}
_LEASE_SECONDS = 30
EXTERNAL_LAUNCHER = "an external launcher (--distributed-executor-backend)"


def connector_of(config: "VllmConfig") -> str | None:
    """vLLM turns --kv-offloading-size into a connector's config only after our checks."""
    named = config.kv_transfer_config.kv_connector if config.kv_transfer_config else None
    if named is None and config.cache_config.kv_offloading_size is not None:
        return OFFLOADING
    return NIXL if named in NIXL_NAMES else named


def lease_seconds(transfer: "KVTransferConfig") -> float:
    seconds = transfer.get_from_extra_config("kv_lease_duration", _LEASE_SECONDS)
    if not _is_positive(seconds):
        raise StartupError(f"kv_lease_duration in --kv-transfer-config must be a positive number, not {seconds!r}.")
    return seconds


def unsupported_connectors(config: "VllmConfig") -> dict[str, object]:
    transfer = config.kv_transfer_config
    connector = connector_of(config)
    if transfer is None and connector is None:
        return {}
    if connector not in (OFFLOADING, NIXL) or (transfer and transfer.kv_connector_module_path):
        return {f"KV connectors other than vLLM's {OFFLOADING} and {NIXL} (--kv-transfer-config)": True}
    parallel = config.parallel_config
    beside = {
        "state layers": config.model_config.is_hybrid,
        "pooling": config.model_config.runner_type == "pooling",
        "pipeline parallel (--pipeline-parallel-size)": parallel.pipeline_parallel_size > 1,
        # Each rank's own scheduler would hear of a finished copy in another step.
        EXTERNAL_LAUNCHER: parallel.distributed_executor_backend == "external_launcher",
        **(_beside_nixl(config, transfer) if transfer and connector == NIXL else _beside_offloading(config)),
    }
    name = NIXL if connector == NIXL else "offloading the KV cache"
    flag = "--kv-transfer-config" if transfer and transfer.kv_connector else "--kv-offloading-size"
    return {f"{name} ({flag}) with {feature}": asked for feature, asked in beside.items()}


def _beside_nixl(config: "VllmConfig", transfer: "KVTransferConfig") -> dict[str, object]:
    if importlib.util.find_spec("nixl") is None:
        raise StartupError(f"The {NIXL} in --kv-transfer-config needs NIXL. Install the extra vllm-gaudi[nixl].")
    lease_seconds(transfer)
    device = transfer.kv_buffer_device  # whose default is the platform's; the host's buffers are used in any case
    return {
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        f"the kv_buffer_device {device!r}": device not in ("cpu", "hpu", "meta"),
        **_unserved_settings(transfer, _NIXL_KEYS, _NIXL_VALUES),
    }


def _beside_offloading(config: "VllmConfig") -> dict[str, object]:
    _require_size(config)
    transfer = config.kv_transfer_config
    return {
        "--kv-offloading-backend lmcache": config.cache_config.kv_offloading_backend != "native",
        "VLLM_USE_SIMPLE_KV_OFFLOAD": vllm.envs.VLLM_USE_SIMPLE_KV_OFFLOAD,
        **(_unserved_settings(transfer, _OFFLOADING_KEYS, _OFFLOADING_VALUES) if transfer else {}),
    }


def _require_size(config: "VllmConfig") -> None:
    size = config.cache_config.kv_offloading_size
    if size is None and config.kv_transfer_config:
        size = config.kv_transfer_config.kv_connector_extra_config.get("cpu_bytes_to_use")
    if isinstance(size, str) and size.isdecimal():
        size = int(size)
    if not _is_positive(size):
        raise StartupError(
            "Offloading needs a positive size: --kv-offloading-size in GiB, or cpu_bytes_to_use in "
            f"kv_connector_extra_config. It is {size!r}."
        )


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number < math.inf


def _unserved_settings(
    transfer: "KVTransferConfig", served_keys: tuple[str, ...], served_values: dict[str, object]
) -> dict[str, object]:
    asked: dict[str, object] = {
        f"{name} in --kv-transfer-config": getattr(transfer, name, False)
        for name in ("enable_kv_checksum", "enable_permute_local_kv")
    }
    for key, value in transfer.kv_connector_extra_config.items():
        is_served = key in served_keys or (key, value) in served_values.items()
        asked[f"{key} = {value!r} in kv_connector_extra_config"] = not is_served
    return asked
