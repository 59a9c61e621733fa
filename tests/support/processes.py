"""Runs a function in a fresh process that already has vLLM imported."""

import atexit
import collections
import contextlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import weakref
from pathlib import Path

import psutil

from tests.support.devices import REAL_CARD, ROOT, STANDIN

STARTED = collections.Counter()  # for the summary of a run

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def environment(device_type, scratch):
    paths = [ROOT] if REAL_CARD or device_type == "cpu" else [ROOT, STANDIN]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "STANDIN_MEMORY_GIB": "0.25",  # the cache fills it, which takes a second for each GiB
        "VLLM_GAUDI_DEVICE": device_type,
        "VLLM_GAUDI_VERIFY_REPLAY": "1",
        "VLLM_CACHE_ROOT": str(scratch),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn" if REAL_CARD else "fork",
    }


def _main(function, args, kwargs, env, log, pipe):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    atexit._clear()  # those are the fork server's
    weakref.finalize._registered_with_atexit = False
    os.environ.update(env)
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        pipe.send((True, function(*args, **kwargs)))
    except BaseException as error:
        traceback.print_exception(error, limit=0 if isinstance(error, SystemExit) else None)  # as Python would, nearly
        pipe.send((False, None))
        raise SystemExit(0 if isinstance(error, SystemExit) and not error.code else 1) from None
    finally:
        atexit._run_exitfuncs()  # as a real process would; vLLM stops its engine there


class Child:
    def __init__(self, device_type, function, *args, env=None, **kwargs):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self._log.touch()
        self._pipe, theirs = _context.Pipe(duplex=False)
        env = {**environment(device_type, self._scratch.name), **(env or {})}
        self.process = _context.Process(target=_main, args=(function, args, kwargs, env, self._log, theirs))
        self.process.start()
        theirs.close()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def failure(self):
        """The log up to its first error, which is the cause of the later ones."""
        first = re.search(r"(?<!`)\b\w+(Error|Exception|Exit): (?!No module named 'torchcodec').*", self.log)
        return self.log[: first and first.end() + 300][-2500:]

    def result(self):
        """What the function returned. If it raised, this fails with the log."""
        succeeded, value = False, None
        with contextlib.suppress(EOFError):
            succeeded, value = self._pipe.recv()
        assert succeeded, self.failure
        return value

    def assert_refused(self, message):
        """It ends with status 1, and `message` is in an error's own text, not just in a traceback or a log line."""
        self.process.join(200)
        assert self.process.exitcode == 1, self.log[-2500:]
        errors = re.findall(r"\b(?:\w+Error|\w+Exit|Unsupported|Refused): (.*(?:\n(?:  Value error,|-) .*)*)", self.log)
        assert any(message in error for error in errors), self.failure

    def family(self):
        return session_members(self.process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        end(self.family())
        self.process.join()
        STARTED["processes"] += 1
        STARTED["engines"] += "; fused kernels: " in self.log  # which each worker logs


def session_members(leader):
    """The live processes of a session that we started, orphans included."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def end(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def isolated(device_type, function, *args, **kwargs):
    with Child(device_type, function, *args, **kwargs) as child:
        return child.result()


def patched(function, *args):
    """For `isolated`: runs the function with all our patches to vLLM installed."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return function(*args)
