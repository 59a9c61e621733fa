"""Ends the requests that are still open when the engine shuts down.

Target: `AsyncLLM.shutdown`.
Reason: after SIGTERM or Ctrl-C those requests wait forever for the stopped engine, and the server waits for them.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM fails open requests on shutdown.
"""

import functools
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError


def apply() -> None:
    original = vars(AsyncLLM)["shutdown"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def shutdown(self: Any, *args: Any, **kwargs: Any) -> None:
        handler = getattr(self, "output_handler", None)
        original(self, *args, **kwargs)
        if handler is not None and not handler.get_loop().is_closed():  # the server calls this on another thread
            error = EngineDeadError()
            error.args = ("The server is shutting down.",)  # its own text speaks of a crash
            handler.get_loop().call_soon_threadsafe(self.output_processor.propagate_error, error)

    shutdown.gaudi_patch = True  # type: ignore[attr-defined]
    AsyncLLM.shutdown = shutdown
