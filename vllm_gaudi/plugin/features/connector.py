"""Defines what the worker's share of any KV connector has in common."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput

from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.features.transfer.mover import BlockMover
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.plugin.features.long_rope import short_table_length

Handshakes = dict[tuple[int, int], KVConnectorHandshakeMetadata]  # by stage and rank


class Connector(Feature):
    """A worker has at most one."""

    name: str
    takes_from_outside = False
    advice: str  # for a host that lacks the room
    mover: BlockMover

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        beside = {
            "state layers": state_layers(setup.model),
            # A request's keys change with its table, and the connector would keep the old ones.
            "a --max-model-len that needs both of LongRoPE's tables": short_table_length(setup.config),
        }
        refuse_any({f"{self.name} with {feature}": asked for feature, asked in beside.items()})

    def build(self, assembly: Assembly) -> None:
        self.cache = assembly.cache
        self.mover = BlockMover(assembly.cache, self.setup.compiler, self.takes_from_outside)
        assembly.parts.append(self.mover)

    def host_pages(self, cache_config: KVCacheConfig) -> int:
        """Says how many this worker keeps in the host's memory."""
        raise NotImplementedError

    def host_bytes(self, cache_config: KVCacheConfig) -> int:
        return self.host_pages(cache_config) * self.mover.page_bytes

    def require_room(self, cache_config: KVCacheConfig, free_bytes: int) -> None:
        """`free_bytes` is this worker's share of the host's."""
        needed = self.host_bytes(cache_config)
        if needed > free_bytes:
            raise StartupError(
                f"For {self.name}, each worker needs {needed / 2**30:.2f} GiB of the host's memory, and "
                f"{free_bytes / 2**30:.2f} are free. {self.advice}."
            )

    def open(self, cache_config: KVCacheConfig) -> None:
        """The cache has its final size."""
        raise NotImplementedError

    def handshakes(self) -> Handshakes | None:
        """Gives what the scheduler shall tell other servers of this worker."""
        return None

    def after_step(self, is_idle: bool) -> KVConnectorOutput | None:
        """This comes once the head is launched, since a drafter writes to the step's blocks too."""
        raise NotImplementedError

    def finish_all(self) -> None:
        """This comes before the cache gives up its memory."""
