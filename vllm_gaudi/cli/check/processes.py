"""Runs part of a check in a process of its own, which frees the card again when it ends."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Answer = TypeVar("Answer")


def in_own_process(function: Callable[..., Answer], *args: object) -> Answer:
    method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *args).result()
