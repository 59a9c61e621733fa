"""Passes a second signal on to the front ends, where there are several. In both versions their parent ignores it."""

import os
import signal

from vllm.v1.utils import APIServerProcessManager

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend.stopping import END_NOW, STOP_SIGNALS
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.utils:APIServerProcessManager.shutdown")
def shut_down_front_ends(original: Original, manager: APIServerProcessManager, timeout: float | None = None) -> None:
    def pass_on(number: int, frame: object) -> None:
        for process in manager.processes:
            if process.is_alive():
                os.kill(present(process.pid), END_NOW)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    original(manager, timeout)
