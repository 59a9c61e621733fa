"""Ends the server soon after a host is lost, even while the engine waits for that host's answer.

In both versions, shutting a queue down wakes only a reader on the same machine. Any other waits out
VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.
"""

import math
import time

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from vllm_gaudi.plugin.patches.patch import Original, patch

_POLL_MILLISECONDS = 500


@patch("vllm.distributed.device_communicators.shm_broadcast:MessageQueue.dequeue")
def dequeue(original: Original, queue: MessageQueue, timeout: float | None = None, indefinite: bool = False) -> object:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while queue._is_remote_reader and not queue.remote_socket.poll(_POLL_MILLISECONDS):
        if getattr(queue, "shutting_down", False):
            raise RuntimeError("A worker has died, or the server is stopping, while an answer was awaited.")
        if time.monotonic() > deadline:
            raise TimeoutError
    return original(queue, timeout, indefinite)
