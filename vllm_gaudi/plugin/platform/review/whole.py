"""Reviews all of a command line of `vllm serve`, without starting anything."""

import argparse
import copy
from collections.abc import Callable
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.usage.usage_lib import UsageContext

from vllm_gaudi.plugin.platform.review.command import obstacles_of_command
from vllm_gaudi.plugin.platform.review.notes import notes_on
from vllm_gaudi.plugin.platform.review.obstacles import Refused
from vllm_gaudi.plugin.platform.start_failure import mistake_in


class Review(NamedTuple):
    obstacles: list[str]
    notes: list[str]


def config_of_a_server(flags: EngineArgs) -> VllmConfig:
    return copy.deepcopy(flags).create_engine_config(UsageContext.OPENAI_API_SERVER)


def review_all(args: argparse.Namespace, build: Callable[[EngineArgs], VllmConfig] = config_of_a_server) -> Review:
    """`build` leaves the flags as they are."""
    obstacles = obstacles_of_command(args)
    flags = AsyncEngineArgs.from_cli_args(args)
    config = None
    try:
        config = build(flags)
    except Refused as refused:
        obstacles += refused.args
    except Exception as error:
        obstacles.append(mistake_in(error, args) or " ".join(f"{type(error).__name__}: {error}".split()))
    return Review(obstacles, [*notes_on(flags, config), *getattr(args, "notes_on_flags", ())])
