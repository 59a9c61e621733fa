"""Makes a refusal at start-up a few lines, whichever process it comes from, and lets Ctrl-C leave no traceback.

Target: `CoreEngineProcManager.__init__` and `wait_for_engine_startup` in the front end, `Executor.__init__` and
    `EngineCore._initialize_kv_caches` in the engine, the workers' logger, and `ServeSubcommand`'s `validate` and `cmd`.
Reason: each process on the way prints a traceback, and the last of them says only that the cause is above.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM passes an engine's error on to its front end.
"""

import contextlib
import functools
import logging
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.engine import utils
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from vllm_gaudi.log import logger
from vllm_gaudi.plugin.platform.start_failure import expect_failure, mistake_in, refusal_in, report, reported


def apply() -> None:
    original_start = vars(utils.CoreEngineProcManager)["__init__"]
    if getattr(original_start, "gaudi_patch", False):
        return

    @functools.wraps(original_start)
    def start_engines(self: Any, *args: Any, **kwargs: Any) -> None:
        expect_failure(self)
        with _handling(signal.SIGINT, signal.SIG_IGN):  # they inherit that, and the front end stops them
            original_start(self, *args, **kwargs)

    start_engines.gaudi_patch = True  # type: ignore[attr-defined]
    utils.CoreEngineProcManager.__init__ = start_engines
    utils.wait_for_engine_startup = _raising_the_cause()(utils.wait_for_engine_startup)
    Executor.__init__ = _ending_the_engine()(vars(Executor)["__init__"])
    EngineCore._initialize_kv_caches = _ending_the_engine()(vars(EngineCore)["_initialize_kv_caches"])
    logging.getLogger("vllm.v1.executor.multiproc_executor").addFilter(_shorten_refusal)
    if serve := sys.modules.get("vllm.entrypoints.cli.serve"):
        serve.ServeSubcommand.validate = _refusing_flags()(serve.ServeSubcommand.validate)
        serve.ServeSubcommand.cmd = staticmethod(_ending_the_command(serve.ServeSubcommand.cmd))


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


@contextlib.contextmanager
def _ending_the_engine() -> Iterator[None]:
    if not multiprocessing.current_process().name.startswith("EngineCore"):  # it has no process of its own
        yield
        return
    try:
        with _handling(signal.SIGTERM, signal.SIG_DFL):  # vLLM's handlers raise KeyboardInterrupt, or wait for the end
            yield
    except Exception as error:
        if report(error):
            raise SystemExit(1) from None
        raise


@contextlib.contextmanager
def _raising_the_cause() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        if cause := reported():
            raise cause from None
        raise


@contextlib.contextmanager
def _refusing_flags() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        logger.error("%s", error)
        raise SystemExit(1) from None


def _ending_the_command(command: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(command)
    def run(args: Any) -> None:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            # asyncio would replace that one with its own, which waits until start-up has let the loop run again.
            signal.signal(signal.SIGINT, functools.partial(signal.default_int_handler))
        try:
            command(args)
        except KeyboardInterrupt:
            raise SystemExit("Stopped during start-up.") from None
        except Exception as error:
            if not (refusal := refusal_in(error) or mistake_in(error, args)):
                raise
            logger.error("%s", refusal)
            raise SystemExit(1) from None

    return run
