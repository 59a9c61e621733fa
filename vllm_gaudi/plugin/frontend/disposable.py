"""Runs native code that may crash or run away in a forked child, with limits on its time and memory.

A fork starts in milliseconds and shares what the parent has loaded. It has none of the parent's other threads, so the
task must not need them or their locks.
"""

import faulthandler
import gc
import os
import pickle
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

import psutil

Result = TypeVar("Result")
_STACK_BYTES = 4 * 2**20  # half of a usual thread's, so that what passes here has room to spare elsewhere
_IDLE_SHARE = 0.1


class TaskFailed(Exception):
    """The task raised, crashed or passed a limit. The message says which."""


def run_disposably(task: Callable[[], Result], seconds: float, memory: int) -> Result:
    """`memory` is in bytes, beyond what the parent holds."""
    code, answer, busy_seconds = _run_in_child(task, seconds, memory)
    if code == -signal.SIGALRM and busy_seconds < seconds * _IDLE_SHARE:
        # It did not run away but waited, as for a library's lock that another thread held at the fork.
        code, answer, _ = _run_in_child(task, seconds, memory)
    if code == -signal.SIGALRM:
        raise TaskFailed(f"it took more than {seconds:g} seconds")
    if code != 0:
        raise TaskFailed(f"it crashed the library that reads it, or needed more than {memory // 2**20} MiB")
    result, problem = pickle.loads(answer)
    if problem is not None:
        raise TaskFailed(problem)
    return result


def _run_in_child(task: Callable[[], object], seconds: float, memory: int) -> tuple[int, bytes, float]:
    """Gives the child's exit code, its answer and its processor time."""
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        try:
            child = os.fork()
            if child == 0:
                _live_as_child(task, writing, seconds, memory)
        finally:
            os.close(writing)
        answer = pipe.read()
    _, status, usage = os.wait4(child, 0)
    return os.waitstatus_to_exitcode(status), answer, usage.ru_utime + usage.ru_stime


def _live_as_child(task: Callable[[], object], writing: int, seconds: float, memory: int) -> NoReturn:
    code = 1
    try:
        _leave_parent(keep=writing)
        _limit(seconds, memory)
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(task)
        error = running.exception()
        answer = (running.result(), None) if error is None else (None, _describe(error))
        with open(writing, "wb") as pipe:
            pickle.dump(answer, pipe)
        code = 0
    finally:
        os._exit(code)


def _describe(error: BaseException) -> str:
    """Describes an error with those that led to it, the first one first."""
    earlier = error.__cause__ or error.__context__
    own = f"{type(error).__name__}: {str(error).strip()[:300]}"
    return own if earlier is None else f"{_describe(earlier)}; then {own}"


def _leave_parent(keep: int) -> None:
    """Lets go of the parent's sockets, log and signal handlers."""
    gc.disable()  # no finalizer of the parent's may run here
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    os.closerange(3, keep)
    os.closerange(keep + 1, os.sysconf("SC_OPEN_MAX"))


def _limit(seconds: float, memory: int) -> None:
    """The kernel enforces these, so they hold even if the parent is gone."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    most = psutil.Process().memory_info().data + memory
    present, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if present == resource.RLIM_INFINITY or most < present:
        resource.setrlimit(resource.RLIMIT_DATA, (most, ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
