"""Makes a server whose engine has died exit with 1, so that a supervisor restarts it.

Target: `AsyncLLM.shutdown` and `ServeSubcommand.cmd`.
Reason: the server then closes as it does when asked to, and exits with 0.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM exits with an error there.
"""

import functools
import sys
import threading
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM


def apply() -> None:
    serve = sys.modules.get("vllm.entrypoints.cli.serve")
    original_shutdown = vars(AsyncLLM)["shutdown"]
    if serve is None or getattr(original_shutdown, "notes_a_death", False):
        return
    original_command = serve.ServeSubcommand.cmd
    was_dead: bool | None = None  # at the first shutdown; any later one finds it dead

    @functools.wraps(original_shutdown)
    def shutdown(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal was_dead
        if was_dead is None:
            is_asked_for = threading.current_thread() is not threading.main_thread()  # as after a signal
            was_dead = not is_asked_for and hasattr(self, "output_handler") and self.errored
        original_shutdown(self, *args, **kwargs)

    @functools.wraps(original_command)
    def command(args: Any) -> None:
        original_command(args)
        if was_dead:
            raise SystemExit("The server has stopped because its engine died. The first error above is the cause.")

    shutdown.notes_a_death = True  # type: ignore[attr-defined]
    AsyncLLM.shutdown = shutdown
    serve.ServeSubcommand.cmd = staticmethod(command)
