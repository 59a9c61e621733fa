"""Makes /health fail when an engine has stopped taking steps.

In both versions it fails only once the engine's process has ended. Here a thread of the engine says every second
whether work has waited too long. A front end takes a long silence for the same.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from vllm import envs
from vllm.v1.engine import EngineCoreOutputs, UtilityOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.serial_utils import UtilityResult

from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.patches.engine.idle_warmup import is_warm
from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.scheduler.rule import GaudiScheduler

_CALL_ID = -1000  # a beat travels as the answer to a call that nobody made
_SECONDS_BETWEEN_BEATS = 1


class Beat(NamedTuple):
    heard_at: float
    is_stalled: bool


_last_beats: dict[int, dict[int, Beat]] = defaultdict(dict)  # by the id of a client's open calls, and then by engine


def _run_busy_loop(original: Original, engine: EngineCoreProc) -> None:
    settings = current_settings()
    has_long_steps = any(engine.model_executor.collective_rpc("may_take_long_steps"))

    def patience() -> float:
        if has_long_steps or (settings.quick_warmup and not is_warm(engine)):
            return max(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, settings.stall_seconds)
        return settings.stall_seconds

    has_ended = threading.Event()
    threading.Thread(target=_beat, args=(engine, patience, has_ended), name="heartbeat", daemon=True).start()
    try:
        original(engine)
    finally:
        has_ended.set()


of_engine = patch("vllm.v1.engine.core:EngineCoreProc.run_busy_loop")(_run_busy_loop)
of_replica = patch("vllm.v1.engine.core:DPEngineCoreProc.run_busy_loop")(_run_busy_loop)


def _beat(engine: EngineCoreProc, patience: Callable[[], float], has_ended: threading.Event) -> None:
    for seconds in seconds_without_a_step(engine):
        news = UtilityResult([engine.engine_index, seconds > patience()])
        beat = EngineCoreOutputs(utility_output=UtilityOutput(_CALL_ID, result=news))
        for client in range(len(engine.addresses.outputs)):
            engine.output_queue.put_nowait((client, beat))
        if has_ended.wait(_SECONDS_BETWEEN_BEATS):
            return


def seconds_without_a_step(engine: EngineCoreProc) -> Iterator[float]:
    """Says for how long work has waited, as far as can be told from looking each time that it is asked."""
    scheduler = cast(GaudiScheduler, engine.scheduler)
    steps = None
    while True:
        has_work = scheduler.has_unfinished_requests() or not engine.input_queue.empty()
        if not has_work or steps != scheduler.finished_steps:
            steps = scheduler.finished_steps
            last_progress = time.monotonic()
        yield time.monotonic() - last_progress


@patch("vllm.v1.engine.core_client:_process_utility_output")
def hear(original: Original, output: UtilityOutput, open_calls: dict[int, object]) -> None:
    if output.call_id != _CALL_ID:
        original(output, open_calls)
        return
    engine_index, is_stalled = present(output.result).result
    _last_beats[id(open_calls)][engine_index] = Beat(time.monotonic(), is_stalled)


@patch("vllm.v1.engine.async_llm:AsyncLLM.check_health")
async def check_health(original: Original, client: AsyncLLM) -> None:
    await original(client)
    longest_silence = current_settings().stall_seconds + _SECONDS_BETWEEN_BEATS
    for engine_index, beat in _last_beats[id(client.engine_core.utility_results)].items():
        if beat.is_stalled or time.monotonic() - beat.heard_at > longest_silence:
            logger.error("Engine %d has stalled, so /health fails. See VLLM_GAUDI_STALL_SECONDS.", engine_index)
            raise EngineDeadError()
