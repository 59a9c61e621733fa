"""Makes a server whose engine has died exit with 1, however it was started, so that a supervisor restarts it.

In both versions the server then closes as it does when asked to, and exits with 0.
"""

import os
import signal

from vllm.v1.engine.async_llm import AsyncLLM

from vllm_gaudi.plugin.frontend.stopping import stop_of_server
from vllm_gaudi.plugin.patches.patch import Original, patch

# A forked engine would pass its signals on to the front end's event loop, which would take them for a stop.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@patch("vllm.v1.engine.async_llm:AsyncLLM.shutdown")
def shutdown(original: Original, engine: AsyncLLM, timeout: float | None = None) -> None:
    stop = stop_of_server.pop(engine, None)
    if stop is None:
        original(engine, timeout)
        return
    has_died = engine.errored and not stop.is_asked_for
    original(engine, stop.seconds_for_the_engine)
    if has_died:
        raise SystemExit("The server has stopped because its engine died. The first error above is the cause.")
