"""Keeps an engine serving while its front ends drain, when a signal has gone to the whole process group.

In both versions the engine then takes no more requests. Those are lost that a front end has accepted and not yet handed
on, such as the next token of a beam search.
"""

import multiprocessing

from vllm.v1.engine.core import EngineCoreProc

from vllm_gaudi.plugin.frontend.stopping import NOTE_FRONT_END
from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.worker.signals import put_off_first_signal

_SECONDS_FOR_THE_FRONT_ENDS = 4  # to say their last words, once their time is up


def _run_busy_loop(original: Original, engine: EngineCoreProc) -> None:
    is_open: dict[int, bool] = {}  # by a front end's process id
    setattr(engine, NOTE_FRONT_END, lambda process_id, is_serving: is_open.update({process_id: is_serving}))
    if multiprocessing.current_process().name.startswith("EngineCore"):  # as Ray's actors are not
        seconds = engine.vllm_config.shutdown_timeout + _SECONDS_FOR_THE_FRONT_ENDS
        put_off_first_signal(seconds, lambda: any(is_open.values()))
    original(engine)


of_engine = patch("vllm.v1.engine.core:EngineCoreProc.run_busy_loop")(_run_busy_loop)
of_replica = patch("vllm.v1.engine.core:DPEngineCoreProc.run_busy_loop")(_run_busy_loop)
