"""Opens the NIXL library, which is an extra of this package."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_gaudi.errors import StartupError

Agent = Any
HOST_MEMORY = "DRAM"
_NAP_MICROSECONDS = 100_000  # at most; the network wakes NIXL's thread


def open_agent() -> Agent:
    """One thread at a time may use it."""
    import nixl

    name = uuid.uuid4().hex
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    config = nixl.nixlAgentConfig()
    config.useProgThread = True
    config.captureTelemetry = True
    config.pthrDelay = _NAP_MICROSECONDS  # NIXL's wrapper sets none, with which that thread takes a whole core
    agent.agent = nixl.nixlAgent(name, config)
    try:
        agent.create_backend("UCX")
    except nixl.nixlBackendError as error:
        raise StartupError("NIXL finds no network to use. Check UCX_TLS and UCX_NET_DEVICES.") from error
    return agent


def register(agent: Agent, arrays: Sequence[np.ndarray]) -> object:
    return agent.register_memory([(array.ctypes.data, array.nbytes, 0, "") for array in arrays], HOST_MEMORY)
