"""Parses the command line of `vllm-gaudi`, and runs its command."""

import argparse
import math
import os
import sys
from importlib import metadata

from vllm_gaudi.cli.check.command import DEFAULT_MODEL, check
from vllm_gaudi.cli.plan.command import CARD_GIB, plan

_QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_VERBOSITY": "error",
}


def main(argv: list[str] | None = None) -> int:
    own, serve_flags = _parser().parse_known_args(argv)
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    # Only the report goes to standard output; whatever vLLM and its workers print goes to standard error.
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)
        try:
            if own.command == "plan":
                return plan(serve_flags, own.card, own.card_memory_gib, own.json, report)
            return check(serve_flags, own.json, report)
        except KeyboardInterrupt:
            return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-gaudi")
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('vllm-gaudi')}")
    commands = parser.add_subparsers(dest="command", required=True)

    planning = commands.add_parser(
        "plan",
        usage="vllm-gaudi plan MODEL --card gaudi2|gaudi3 [--card-memory-gib GIB] [--json] [flags of vllm serve]",
        help="say whether a model is served and fits, without a card or its weights",
        description="Goes through the start of `vllm serve MODEL` on tensors without contents.",
        allow_abbrev=False,
    )
    planning.add_argument("--card", required=True, type=str.lower, choices=CARD_GIB, help="its generation")
    sizes = " and ".join(map(str, CARD_GIB.values()))
    planning.add_argument("--card-memory-gib", type=_size, metavar="GIB", help=f"in place of {sizes}")
    planning.add_argument("--device", type=str.lower, choices=("auto", "hpu"), help=argparse.SUPPRESS)
    planning.add_argument("--json", action="store_true", help="print one JSON document")

    checking = commands.add_parser(
        "check",
        usage="vllm-gaudi check [MODEL] [--json] [flags of vllm serve]",
        help="test this machine's device against the CPU",
        description=f"Checks versions, fused kernels and MODEL (default {DEFAULT_MODEL}) against a CPU reference.",
        allow_abbrev=False,
    )
    checking.add_argument("--json", action="store_true", help="print one JSON document, for bug reports")
    return parser


def _size(text: str) -> float:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return size
