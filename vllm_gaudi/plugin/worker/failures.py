"""Keeps one rank's error from leaving the others to hang, or to take its next results for this step's."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from vllm_gaudi.log import logger

Result = TypeVar("Result")

_SECONDS_TO_BE_HEARD = 10


def ending_on_error(call: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps a step of one of several ranks. vLLM hears only one rank's errors, and lets the others go on."""

    @functools.wraps(call)
    def run(*args: object) -> Result:
        try:
            return call(*args)
        except Exception:
            logger.exception("A rank has failed, which ends the server.")
            raise SystemExit(1) from None

    return run


@contextlib.contextmanager
def ending_soon_on_error(rank: int) -> Iterator[None]:
    """Wraps a part of start-up.

    The engine reads the first rank's answer first, and that rank may be waiting for this one.
    """
    try:
        yield
    except Exception:
        if rank > 0:
            timer = threading.Timer(_SECONDS_TO_BE_HEARD, os._exit, (1,))
            timer.daemon = True
            timer.start()
        raise
