"""Builds the engine's config, or finds all that stands in the way."""

import copy
import os
from collections.abc import Callable
from typing import TYPE_CHECKING
from unittest import mock

from vllm_gaudi.config.bucket_file import read_bucket_file
from vllm_gaudi.config.inc import read_inc_config
from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.platform.local_workers import local_workers
from vllm_gaudi.plugin.platform.review.inc import attach_inc
from vllm_gaudi.plugin.platform.review.notes import changes_to
from vllm_gaudi.plugin.platform.review.obstacles import Refused, is_refusal, messages_of, obstacles_in
from vllm_gaudi.plugin.platform.review.words import Named, default_of, mentions, typed_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

Build = Callable[["EngineArgs"], "VllmConfig"]
_DEVICE = "VLLM_GAUDI_DEVICE"


def reviewed_config(flags: "EngineArgs", build: Build) -> "VllmConfig":
    as_typed = _copy_of(flags)
    try:
        return _attempt(flags, build)
    except Exception as error:
        if not is_refusal(error):
            raise
        with mock.patch.dict(os.environ):
            raise Refused(*_all_obstacles(error, as_typed, build)) from error


def _attempt(flags: "EngineArgs", build: Build) -> "VllmConfig":
    settings = current_settings()
    if settings.bucket_file:
        read_bucket_file(settings.bucket_file)
    inc = read_inc_config(settings.quant_config) if settings.quant_config else None
    vars(flags).update((change.field, change.value) for change in changes_to(flags))
    config = build(flags)
    if inc:
        attach_inc(config, inc)
    _require_enough_cards(config)
    return config


def _all_obstacles(error: Exception | None, flags: "EngineArgs", build: Build) -> list[str]:
    seen: set[str] = set()
    set_aside: list[str] = []
    lines = []
    while error and str(error) not in seen:
        seen.add(str(error))
        obstacles = obstacles_in(error, flags)
        if not isinstance(error, StartupError) and not any(any(obstacle.named) for obstacle in obstacles):
            obstacles = obstacles_in(error, flags, _culprit(error, flags, build))
        if not _follows_from(error, set_aside):
            lines += [obstacle.line for obstacle in obstacles]
        for obstacle in obstacles:
            _set_aside(obstacle.named, flags)
            set_aside += obstacle.named.fields
        if _DEVICE in str(error):  # the rest can be reviewed without a card
            os.environ[_DEVICE] = "cpu"
        error = _error_of(flags, build)
    return list(dict.fromkeys(lines))


def _follows_from(error: Exception, set_aside: list[str]) -> bool:
    """Says whether vLLM objects to a default that the review itself has put in."""
    names = set_aside + ["world_size" for name in set_aside if name.endswith("_parallel_size")]
    return not isinstance(error, StartupError) and any(mentions(" ".join(messages_of(error)), name) for name in names)


def _copy_of(flags: "EngineArgs") -> "EngineArgs":
    """vLLM fills in its defaults, also within a dict."""
    own = copy.copy(flags)
    vars(own).update((name, dict(value)) for name, value in vars(flags).items() if isinstance(value, dict))
    return own


def _set_aside(named: Named, flags: "EngineArgs") -> None:
    vars(flags).update((name, default_of(flags, name)) for name in named.fields)
    for name in named.variables:
        os.environ.pop(name, None)


def _error_of(flags: "EngineArgs", build: Build) -> Exception | None:
    try:
        _attempt(_copy_of(flags), build)
    except Exception as error:
        return error
    return None


def _culprit(error: Exception, flags: "EngineArgs", build: Build) -> str | None:
    """Finds the flag behind a message that names none: without it the message goes, and no other asks for it."""
    for name in typed_fields(flags):
        without = copy.copy(flags)
        _set_aside(Named([name], []), without)
        other = _error_of(without, build)
        if other is None:
            return name
        is_missed = mentions(" ".join(messages_of(other)), name)
        if is_refusal(other) and messages_of(other) != messages_of(error) and not is_missed:
            return name
    return None


def _require_enough_cards(config: "VllmConfig") -> None:
    parallel = config.parallel_config
    modules = current_settings().modules
    is_local = parallel.distributed_executor_backend in ("uni", "mp") and parallel.data_parallel_backend != "ray"
    workers = local_workers(config)
    takes_cards = config.device_config.device_type != "cpu" and not parallel.assigned_physical_gpu_ids
    if is_local and takes_cards and 0 < len(modules) < workers:
        raise StartupError(
            f"HABANA_VISIBLE_MODULES={','.join(map(str, modules))}: This machine's {workers} workers need a card each. "
            "List more, or lower --tensor-parallel-size."
        )
