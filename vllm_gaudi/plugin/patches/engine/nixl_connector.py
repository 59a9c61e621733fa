"""Gives the scheduler our subclass of the NixlConnector."""

from vllm.config import KVTransferConfig

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.connectors import NIXL_NAMES


@patch("vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.get_connector_class")
def get_connector_class(original: Original, factory: type, kv_transfer_config: KVTransferConfig) -> type:
    if kv_transfer_config.kv_connector not in NIXL_NAMES:
        return original(factory, kv_transfer_config)
    from vllm_gaudi.plugin.scheduler.nixl.connector import NixlConnector

    return NixlConnector
