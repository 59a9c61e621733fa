"""Gives `--device` to the commands that build a plain EngineArgs, such as `vllm bench latency`.

In both versions only AsyncEngineArgs hands its parser to the platform. Elsewhere `--device` is read as `--device-ids`.
"""

from argparse import ArgumentParser

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.platform import add_device_flag


@patch("vllm.engine.arg_utils:EngineArgs.add_cli_args")
def add_cli_args(original: Original, parser: ArgumentParser) -> ArgumentParser:
    parser = original(parser)
    add_device_flag(parser)
    return parser
