"""Runs part of a check in a process of its own, which frees the card again when it ends."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Answer = TypeVar("Answer")


def in_own_process(function: Callable[..., Answer], *args: object) -> Answer:
    method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method), _begin) as pool:
        return pool.submit(function, *args).result()


def _begin() -> None:
    """Arguments that arrive pickled would not load our patches."""
    _end_with_the_check()
    from vllm.plugins import load_general_plugins

    load_general_plugins()


def _end_with_the_check() -> None:
    """If the check is killed, this process and its engine would keep the card."""

    def watch() -> None:
        check = multiprocessing.parent_process()
        assert check is not None
        check.join()
        from vllm.utils.system_utils import kill_process_tree

        kill_process_tree(os.getpid())

    threading.Thread(target=watch, daemon=True).start()
