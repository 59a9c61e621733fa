"""Has an idle engine compile the shapes that a quick warm-up has left, one at a time, and report its device.

In both versions an idle engine never calls its workers.
"""

from typing import cast

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.scheduler.rule import GaudiScheduler


@patch("vllm.v1.engine.core:EngineCoreProc._notify_idle_state_callbacks")
def before_waiting_for_input(original: Original, engine: EngineCoreProc) -> None:
    original(engine)
    if is_warm(engine) or not _has_nothing_to_do(engine):
        return
    answers = engine.model_executor.collective_rpc("continue_warm_up")
    is_done, worker_stats = min(answers, key=lambda answer: answer[0])  # ranks may differ in their shapes
    vars(engine)["gaudi_warm"] = is_done
    if stats := engine.scheduler.make_stats():
        stats.cudagraph_stats = worker_stats
        engine.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))
    engine.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))  # so that the engine comes by again


def is_warm(engine: EngineCoreProc) -> bool:
    return getattr(engine, "gaudi_warm", False)


def _has_nothing_to_do(engine: EngineCoreProc) -> bool:
    """A paused scheduler hides its requests from `has_work`, so they are looked for directly."""
    has_requests = bool(cast(GaudiScheduler, engine.scheduler).requests)
    is_awake = engine.is_running() and not engine.model_executor.is_sleeping
    return is_awake and engine.input_queue.empty() and not (engine.has_work() or has_requests)
