"""Lets SIGTERM end a server that is still warming up.

Target: `vllm.v1.engine.utils.wait_for_engine_startup`.
Reason: the server turns SIGTERM into KeyboardInterrupt, which the socket context around this wait swallows. Both the
    server and its engine then hang.
Versions: 0.26.0, 0.35.0.
Remove when: `zmq_socket_ctx` lets KeyboardInterrupt through.
"""

import functools
from typing import Any

from vllm.v1.engine import utils


def apply() -> None:
    original = utils.wait_for_engine_startup
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def wait_for_engine_startup(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except KeyboardInterrupt:
            raise SystemExit("Stopped during start-up.") from None

    wait_for_engine_startup.gaudi_patch = True  # type: ignore[attr-defined]
    utils.wait_for_engine_startup = wait_for_engine_startup
