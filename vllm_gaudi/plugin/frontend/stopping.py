"""Defines how a server stops.

A signal closes its port and lets open requests finish; a second one, or the time, ends them.
"""

import asyncio
import contextlib
import logging
import math
import multiprocessing
import os
import signal
import time
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_gaudi.log import logger

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
END_NOW = signal.SIGUSR1  # how one of several front ends hears of a second signal
NOTE_FRONT_END = "gaudi_note_front_end"  # a method of the engine; see the patch `group_signal`
_ECHO_SECONDS = 0.1  # a signal to a process group also comes again from a parent that passes it on
_SECONDS_FOR_LAST_WORDS = 2
_SECONDS_FOR_AN_ANSWER = 1
_SECONDS_FOR_AN_IDLE_ENGINE = 20


class Stop:
    def __init__(self, server: uvicorn.Server, engine: AsyncLLM) -> None:
        self.seconds_for_the_engine = _SECONDS_FOR_AN_IDLE_ENGINE  # to exit, before it is killed
        self._server = server
        self._engine = engine
        self._asked_at = math.inf
        self._ending: asyncio.Task[None] | None = None

    @property
    def is_asked_for(self) -> bool:
        return self._asked_at < math.inf

    def on_signal(self) -> None:
        if not self.is_asked_for:
            self._begin()
        elif time.monotonic() - self._asked_at > _ECHO_SECONDS and not _is_one_of_several():
            self.end_open_requests()

    def _begin(self) -> None:
        self._asked_at = time.monotonic()
        seconds = self._engine.vllm_config.shutdown_timeout
        logger.info("Stopping. Open requests have %d seconds to finish, and a second signal ends them.", seconds)
        self._speak_of_no_crash()
        self._server.should_exit = True
        asyncio.get_running_loop().call_later(seconds, self.end_open_requests)

    def end_open_requests(self) -> None:
        self._ending = self._ending or asyncio.create_task(self._end_open_requests())

    async def _end_open_requests(self) -> None:
        outputs = self._engine.output_processor
        open_requests = list(outputs.request_states)
        outputs.propagate_error(EngineDeadError())
        await self._engine.engine_core.abort_requests_async(open_requests)
        await asyncio.sleep(_SECONDS_FOR_LAST_WORDS)
        self.seconds_for_the_engine = 0
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    def _speak_of_no_crash(self) -> None:
        """A signal to the whole group also reaches the engine, which obeys a second one and may then be gone first."""
        error = EngineDeadError()
        message = "The server is shutting down."
        vars(error)["CLIENT_MESSAGE"] = message
        error.args = (message,)  # which 0.26.0 reads instead
        outputs = self._engine.output_processor
        propagate = outputs.propagate_error
        outputs.propagate_error = lambda e: propagate(error)
        for log_handler in logging.getLogger("vllm").handlers:
            log_handler.addFilter(_is_news)


stop_of_server: dict[AsyncLLM, Stop] = {}


@contextlib.asynccontextmanager
async def stop_on_signals(app: FastAPI) -> AsyncIterator[None]:
    """This is a lifespan of the app. It takes the signals from vLLM, which would stop the engine first."""
    server = getattr(app.state, "server", None)
    engine = getattr(app.state, "engine_client", None)
    if not (server and engine):  # a server that only renders prompts has no engine
        yield
        return
    stop = stop_of_server[engine] = Stop(server, engine)
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop.on_signal)
    if _is_one_of_several():
        loop.add_signal_handler(END_NOW, stop.end_open_requests)
    await _tell_the_engines(engine, is_serving=True)
    yield
    await _tell_the_engines(engine, is_serving=False)


async def _tell_the_engines(engine: AsyncLLM, is_serving: bool) -> None:
    """An engine that is busy, stopping or dead is not waited for. vLLM reports the second as a bare Exception."""
    with contextlib.suppress(Exception):
        told = engine.engine_core.call_utility_async(NOTE_FRONT_END, os.getpid(), is_serving)
        await asyncio.wait_for(told, _SECONDS_FOR_AN_ANSWER)


def _is_one_of_several() -> bool:
    """Such a front end gets its parent's SIGTERM as well as any signal to the group."""
    return multiprocessing.current_process().name.startswith("ApiServer")


def _is_news(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], EngineDeadError):
        return False
    return "exited unexpectedly" not in str(record.msg)
