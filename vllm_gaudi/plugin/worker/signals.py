"""Ctrl-C, and systemd's stop, reach every process of a server. A rank that ended at once would look like a crash."""

import multiprocessing
import os
import signal
import threading
from typing import Any

_SECONDS_FOR_THE_ENGINE = 5  # to stop its ranks, once it has drained


def let_the_engine_stop_first(shutdown_timeout: float) -> None:
    """A rank with a process of its own obeys its first signal late. Its parent may be waiting for that."""
    if not multiprocessing.current_process().name.startswith("VllmWorker"):
        return
    originals = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def put_off(number: int, frame: Any) -> None:
        for each, handler in originals.items():
            signal.signal(each, handler)
        timer = threading.Timer(shutdown_timeout + _SECONDS_FOR_THE_ENGINE, os.kill, (os.getpid(), number))
        timer.daemon = True
        timer.start()

    for number in originals:
        signal.signal(number, put_off)
