"""Makes a refusal at start-up a few lines, whichever process it comes from, and lets a signal end a start.

In both versions each process on the way prints a traceback, and the last of them says only that the cause is above.
"""

import contextlib
import functools
import logging
import multiprocessing
import signal
import threading
from argparse import Namespace
from collections.abc import Iterator

from vllm_gaudi.log import logger
from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.start_failure import expect_failure, mistake_in, refusal_in, report, reported

_STOPPED = "Stopped during start-up."


@patch("vllm.entrypoints.cli.serve:ServeSubcommand.cmd", if_imported=True)
def run_command(original: Original, args: Namespace) -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # asyncio would replace that one with its own, which waits until start-up has let the loop run again.
        signal.signal(signal.SIGINT, functools.partial(signal.default_int_handler))
    try:
        original(args)
    except KeyboardInterrupt:
        raise SystemExit(_STOPPED) from None
    except Exception as error:
        if not (refusal := refusal_in(error) or mistake_in(error, args)):
            raise
        logger.error("%s", refusal)
        raise SystemExit(1) from None


@patch("vllm.v1.engine.utils:CoreEngineProcManager.__init__")
def start_engines(original: Original, manager: object, *args: object, **kwargs: object) -> None:
    expect_failure(manager)
    with _handling(signal.SIGINT, signal.SIG_IGN):  # they inherit that, and the front end stops them
        original(manager, *args, **kwargs)


@patch("vllm.v1.engine.utils:wait_for_engine_startup")
def wait_for_engines(original: Original, *args: object, **kwargs: object) -> object:
    try:
        return original(*args, **kwargs)
    except KeyboardInterrupt:  # SIGTERM becomes one too. The socket's context around this wait would swallow it.
        raise SystemExit(_STOPPED) from None
    except RuntimeError:
        if cause := reported():
            raise cause from None
        raise


def _end_the_engine_on_refusal(original: Original, *args: object, **kwargs: object) -> object:
    if not multiprocessing.current_process().name.startswith("EngineCore"):  # it has no process of its own
        return original(*args, **kwargs)
    try:
        with _handling(signal.SIGTERM, signal.SIG_DFL):  # vLLM's handlers raise KeyboardInterrupt, or wait for the end
            return original(*args, **kwargs)
    except Exception as error:
        if report(error):
            raise SystemExit(1) from None
        raise


start_workers = patch("vllm.v1.executor:Executor.__init__")(_end_the_engine_on_refusal)
warm_up = patch("vllm.v1.engine.core:EngineCore._initialize_kv_caches")(_end_the_engine_on_refusal)


@patch("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
def start_worker(original: Original, *args: object, **kwargs: object) -> None:
    """A spawned worker has loaded no plugin before this."""
    logging.getLogger("vllm.v1.executor.multiproc_executor").addFilter(_shorten_refusal)
    original(*args, **kwargs)


@contextlib.contextmanager
def _handling(number: int, handler: signal.Handlers) -> Iterator[None]:
    with contextlib.ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread():
            afterwards.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _shorten_refusal(record: logging.LogRecord) -> bool:
    """A worker logs its error, and tells the engine only that it had one."""
    if record.exc_info and (error := record.exc_info[1]):
        report(error)
        if refusal := refusal_in(error):
            record.msg = refusal
            record.args = ()
            record.exc_info = None
    return True
