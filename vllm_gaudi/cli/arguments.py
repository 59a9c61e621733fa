"""Reads the command line of `vllm serve`. Flags of its HTTP server are accepted, and have nothing to act on."""

import importlib
from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.platform.review.command import obstacles_of_command
from vllm_gaudi.plugin.platform.review.obstacles import Refused
from vllm_gaudi.plugin.platform.review.parsing import USAGE


class _Parser(FlexibleArgumentParser):
    """Raises where argparse would print pages of usage and exit, so that the reason gets into the report."""

    def error(self, message: str) -> NoReturn:
        raise StartupError(message)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise StartupError((message or "").removeprefix(f"{self.prog}: error: "))


def parse_serve_flags(flags: list[str], default_model: str | None = None) -> Namespace:
    """It refuses only what cannot be parsed. The rest is for the review."""
    serve_flags = importlib.import_module(vllm_version.serve_flags_module)
    args = serve_flags.make_arg_parser(_Parser(prog="vllm-gaudi", usage=USAGE)).parse_args(flags)
    named = any(flag.partition("=")[0] in ("--model", "--config") for flag in flags)
    args.model = args.model_tag or (args.model if named else default_model)
    if args.model is None:
        raise StartupError("Name a model, as for vllm serve.")
    if args.model.startswith(("/", "./", "../")) and not Path(args.model).exists():
        raise StartupError(f"There is no model at {args.model}.")
    return args


def read_serve_flags(flags: list[str], default_model: str | None = None) -> tuple[EngineArgs, list[LoRAModulePath]]:
    """Gives the engine's arguments, and the entries of `--lora-modules`."""
    args = parse_serve_flags(flags, default_model)
    if obstacles := obstacles_of_command(args):
        raise Refused(*obstacles)
    return AsyncEngineArgs.from_cli_args(args), args.lora_modules or []
