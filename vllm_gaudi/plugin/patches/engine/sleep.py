"""Has the engine ask all ranks before it sleeps or takes other weights, and forget what it had cached of the old ones.

In both versions an error on one rank leaves the others' answers unread, and new weights meet the old ones' keys.
"""

from typing import Any

from vllm.config import ParallelConfig
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.engine.core:EngineCore.sleep")
def sleep(original: Original, engine: EngineCore, level: int = 1, *args: object, **kwargs: object) -> object:
    if level > 0 and (reason := _first_reason(engine, "why_not_sleep", (level,))):
        if isinstance(engine, DPEngineCoreProc) and engine.vllm_config.model_config.enable_sleep_mode:
            original(engine, 0, *args, **kwargs)  # since replicas that have room wait until all have paused
            reason += " The replicas have paused; wake them up."
        raise ValueError(f"The engine cannot sleep. {reason}")
    return original(engine, level, *args, **kwargs)


@patch("vllm.v1.engine.core:EngineCore.collective_rpc")
def collective_rpc(
    original: Original,
    engine: EngineCore,
    method: object,
    timeout: float | None = None,
    args: tuple = (),
    kwargs: dict[str, Any] | None = None,
) -> object:
    if method != "reload_weights":
        return original(engine, method, timeout, args, kwargs)
    weights, folder = _read_arguments(*args, **(kwargs or {}))
    if isinstance(engine, DPEngineCoreProc) and not engine.is_scheduler_paused():
        raise ValueError("Replicas that share their experts take other weights only while they are paused or asleep.")
    if reason := _first_reason(engine, "why_not_reload", ()):
        raise ValueError(f"The weights cannot be loaded. {reason}")
    engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.reset_encoder_cache()
    reason = _first_reason(engine, "stage_weights", (weights, folder))
    if isinstance(engine, DPEngineCoreProc) and ParallelConfig.has_unfinished_dp(engine.dp_group, bool(reason)):
        reason = reason or "Another replica has refused them."  # that call says whether any replica gave True
    answers = engine.model_executor.collective_rpc("finish_reload", args=(reason is None,))
    if reason:
        raise ValueError(f"The weights cannot be loaded. {reason}")
    return answers


def _read_arguments(
    weights_iterator: object = None, weights_path: str | None = None, is_checkpoint_format: bool = True
) -> tuple[object, str | None]:
    if not is_checkpoint_format:
        raise ValueError("vllm_gaudi takes weights only as a checkpoint has them (is_checkpoint_format).")
    return weights_iterator, weights_path


def _first_reason(engine: EngineCore, method: str, args: tuple) -> str | None:
    return next(filter(None, engine.model_executor.collective_rpc(method, args=args)), None)
