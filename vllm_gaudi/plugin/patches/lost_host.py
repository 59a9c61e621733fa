"""Ends the server soon after a host is lost, even while the engine waits for that host's answer.

Target: `MessageQueue.dequeue`, for a queue from another machine.
Reason: shutting a queue down wakes only a reader on the same machine. Any other waits out
    VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, five minutes, in which /health says that all is well.
Versions: 0.26.0, 0.35.0.
Remove when: `MessageQueue.shutdown` wakes every reader.
"""

import functools
import math
import time
from typing import Any

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

_POLL_MILLISECONDS = 500


def apply() -> None:
    original = vars(MessageQueue)["dequeue"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def dequeue(self: Any, timeout: float | None = None, indefinite: bool = False) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._is_remote_reader and not self.remote_socket.poll(_POLL_MILLISECONDS):
            if getattr(self, "shutting_down", False):
                raise RuntimeError("A worker has died, or the server is stopping, while an answer was awaited.")
            if time.monotonic() > deadline:
                raise TimeoutError
        return original(self, timeout, indefinite)

    dequeue.gaudi_patch = True  # type: ignore[attr-defined]
    MessageQueue.dequeue = dequeue
