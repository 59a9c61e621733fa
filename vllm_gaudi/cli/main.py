"""Parses the command line of `vllm-gaudi`, and runs its command."""

import argparse
import math
import os
import sys
from dataclasses import asdict
from importlib import metadata

from vllm_gaudi.cli.check.command import DEFAULT_MODEL, Text, check
from vllm_gaudi.cli.load import Load
from vllm_gaudi.cli.plan.command import CARD_GIB, plan
from vllm_gaudi.config.lazy_mode import leave_lazy_mode

_MOST_CHARACTERS = 200_000  # of a text for --perplexity; far more than its tokens take
_QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_VERBOSITY": "error",
}


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    own, serve_flags = parser.parse_known_args(argv)
    given = {name: value for name in asdict(Load()) if (value := getattr(own, name))}
    if own.command == "check" and given and not own.speed:
        parser.error("--input, --output and --concurrency need --speed")
    if own.command == "check" and own.reference and own.perplexity is None:
        parser.error("--reference needs --perplexity")
    if own.command == "check" and own.speed and own.perplexity is not None:
        parser.error("--perplexity and --speed each need a run of their own")
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    leave_lazy_mode()
    # Only the report goes to standard output; whatever vLLM and its workers print goes to standard error.
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)
        try:
            if own.command == "plan":
                load = Load(**given) if given else None
                return plan(serve_flags, own.card, own.card_memory_gib, load, own.json, report)
            text = Text(own.perplexity, own.reference) if own.perplexity is not None else None
            return check(serve_flags, Load(**given) if own.speed else None, text, own.json, report)
        except KeyboardInterrupt:
            return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-gaudi")
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('vllm-gaudi')}")
    commands = parser.add_subparsers(dest="command", required=True)

    planning = commands.add_parser(
        "plan",
        usage="vllm-gaudi plan MODEL --card CARD [--card-memory-gib GIB] [LOAD] [--json] [flags of vllm serve]",
        help="say whether a model is served and fits, and estimate its speed, without a card or its weights",
        description="Goes through the start of `vllm serve MODEL` on tensors without contents.",
        allow_abbrev=False,
    )
    planning.add_argument("--card", required=True, type=str.lower, choices=CARD_GIB, help="its generation")
    sizes = " and ".join(map(str, CARD_GIB.values()))
    planning.add_argument("--card-memory-gib", type=_size, metavar="GIB", help=f"in place of {sizes}")
    planning.add_argument("--device", type=str.lower, choices=("auto", "hpu"), help=argparse.SUPPRESS)
    planning.add_argument("--json", action="store_true", help="print one JSON document")
    _add_load(planning, "Any of these asks for an estimate of the speed.")

    checking = commands.add_parser(
        "check",
        usage="vllm-gaudi check [MODEL] [--perplexity FILE | --speed [LOAD]] [--json] [flags of vllm serve]",
        help="test this machine's device against the CPU",
        description=f"Checks versions, fused kernels and MODEL (default {DEFAULT_MODEL}) against a CPU reference.",
        allow_abbrev=False,
    )
    checking.add_argument("--json", action="store_true", help="print one JSON document, for bug reports")
    checking.add_argument("--perplexity", type=_text, metavar="FILE", help="only compare perplexities, on this text")
    checking.add_argument("--reference", metavar="MODEL", help="the 16-bit original of a quantized MODEL, for that")
    checking.add_argument("--speed", action="store_true", help="also time a load's steps, on each path")
    _add_load(checking, "These say which steps --speed times.")
    return parser


def _add_load(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("LOAD", description)
    meanings = {"input": "tokens of each prompt", "output": "tokens of each answer", "concurrency": "requests at once"}
    for name, default in asdict(Load()).items():
        group.add_argument(f"--{name}", type=_count, metavar="N", help=f"{meanings[name]}; {default} by default")


def _text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path!r} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path!r} is not UTF-8; save it as that") from None


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999999, in digits only")
    return int(text)


def _size(text: str) -> float:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return size
