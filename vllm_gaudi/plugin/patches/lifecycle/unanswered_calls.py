"""Fails the calls that wait for an engine when it dies.

In both versions they wait for ever. One is made during start-up, so that server would neither serve nor exit.
"""

import asyncio
from functools import partial

from vllm.v1.engine.core_client import AnyFuture, AsyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.engine.core_client:AsyncMPClient._ensure_output_queue_task")
def start_reading(original: Original, client: AsyncMPClient) -> None:
    is_first = client.resources.output_queue_task is None
    original(client)
    if is_first:
        present(client.resources.output_queue_task).add_done_callback(partial(_fail_all, client.utility_results))


def _fail_all(calls: dict[int, AnyFuture], reader: asyncio.Task) -> None:
    for call in calls.values():
        if not call.done():
            call.set_exception(EngineDeadError())
