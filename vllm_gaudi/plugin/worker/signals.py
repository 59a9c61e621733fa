"""Ctrl-C, and systemd's stop, reach every process of a server. One that ended at once would lose open requests."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

_SECONDS_FOR_THE_ENGINE = 8  # to stop its ranks, once it has drained


def let_the_engine_stop_first(shutdown_timeout: float) -> None:
    """A rank with a process of its own obeys its first signal late. Its parent may be waiting for that."""
    if multiprocessing.current_process().name.startswith("VllmWorker"):
        put_off_first_signal(shutdown_timeout + _SECONDS_FOR_THE_ENGINE, lambda: True)


def put_off_first_signal(seconds: float, is_needed: Callable[[], bool]) -> None:
    """The process obeys its second signal at once, and also its first if it is not needed just then."""
    originals = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def put_off(number: int, frame: FrameType | None) -> None:
        for each, handler in originals.items():
            signal.signal(each, handler)
        timer = threading.Timer(seconds if is_needed() else 0, os.kill, (os.getpid(), number))
        timer.daemon = True
        timer.start()

    for number in originals:
        signal.signal(number, put_off)
