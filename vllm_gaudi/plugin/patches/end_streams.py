"""Ends the requests that are still open when the engine shuts down.

Target: `AsyncLLM.shutdown`, and vLLM's log handlers.
Reason: after SIGTERM or Ctrl-C those requests wait forever for the stopped engine, and the server waits for them.
    Each that is ended would log a traceback.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM fails open requests on shutdown.
"""

import functools
import logging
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
        if handler and not self.errored:
            _speak_of_no_crash(self.output_processor)
        original(self, *args, **kwargs)
        if handler and not handler.get_loop().is_closed():  # the server calls this on another thread
            handler.get_loop().call_soon_threadsafe(self.output_processor.propagate_error, EngineDeadError())

    shutdown.gaudi_patch = True  # type: ignore[attr-defined]
    AsyncLLM.shutdown = shutdown


def _speak_of_no_crash(output_processor: Any) -> None:
    """vLLM's own handler may be the first to find the engine gone."""
    error = EngineDeadError()
    error.args = ("The server is shutting down.",)
    propagate = output_processor.propagate_error
    output_processor.propagate_error = lambda _: propagate(error)
    for log_handler in logging.getLogger("vllm").handlers:
        log_handler.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], EngineDeadError))
