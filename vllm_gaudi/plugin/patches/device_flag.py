"""Gives `--device` to the commands that build a plain EngineArgs, such as `vllm bench latency`.

Target: `EngineArgs.add_cli_args`.
Reason: only AsyncEngineArgs hands its parser to the platform; elsewhere `--device` is read as `--device-ids`.
Versions: 0.26.0, 0.35.0.
Remove when: EngineArgs calls `pre_register_and_update` with its parser.
"""

import functools
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.plugin.platform.platform import add_device_flag


def apply() -> None:
    original = EngineArgs.add_cli_args
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def add_cli_args(parser: Any) -> Any:
        parser = original(parser)
        add_device_flag(parser)
        return parser

    add_cli_args.gaudi_patch = True  # type: ignore[attr-defined]
    EngineArgs.add_cli_args = staticmethod(add_cli_args)
