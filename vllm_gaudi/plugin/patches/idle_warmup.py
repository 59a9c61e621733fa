"""Has an idle engine compile the shapes that a quick warm-up has left, one at a time, and report its device.

Target: `EngineCoreProc._notify_idle_state_callbacks`, which runs just before the engine waits for input.
Reason: an idle engine never calls its workers.
Versions: 0.26.0, 0.35.0.
Remove when: a worker can ask to be called while the engine is idle.
"""

import functools
from typing import Any

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc


def apply() -> None:
    original = vars(EngineCoreProc)["_notify_idle_state_callbacks"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def on_idle(self: Any) -> None:
        original(self)
        if getattr(self, "gaudi_warm", False) or not _has_nothing_to_do(self):
            return
        answers = self.model_executor.collective_rpc("continue_warm_up")
        self.gaudi_warm, worker_stats = min(answers, key=lambda answer: answer[0])  # stages may differ in their shapes
        if stats := self.scheduler.make_stats():
            stats.cudagraph_stats = worker_stats
            self.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))
        self.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))  # so that the engine comes by again

    on_idle.gaudi_patch = True  # type: ignore[attr-defined]
    EngineCoreProc._notify_idle_state_callbacks = on_idle


def _has_nothing_to_do(engine: Any) -> bool:
    """A paused scheduler hides its requests from `has_work`, so they are looked for directly."""
    return (
        engine.is_running() and engine.input_queue.empty() and not engine.has_work() and not engine.scheduler.requests
    )
