"""Has the parser of `vllm serve` take what Intel's scripts pass, and go on past what it cannot read."""

import argparse
import contextlib
import difflib
import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

from vllm_gaudi.log import logger

USAGE = "vllm serve"  # that of a parser whose bad flags the review reads

# Intel's scripts still pass these. They affected only speed or the log. With each, whether it takes a value.
_RETIRED = {
    "--disable-log-requests": False,
    "--max-num-prefill-seqs": True,
    "--max-seq-len-to-capture": True,
    "--num-scheduler-steps": True,
    "--swap-space": True,
    "--use-padding-aware-scheduling": False,
    "--use-v2-block-manager": False,
    "--weights-load-device": True,
}


def add_retired_flags(parser: argparse.ArgumentParser) -> None:
    for flag, takes_a_value in _RETIRED.items():
        with contextlib.suppress(argparse.ArgumentError):  # the parser has it already
            parser.add_argument(
                flag, action=_Retired, nargs=int(takes_a_value), default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )


class _Retired(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        note = f"{' '.join((self.option_strings[0], *values))}: No effect; vLLM no longer has it."
        vars(namespace).setdefault("notes_on_flags", []).append(note)
        logger.warning("%s", note)


def keep_bad_flags(parser: argparse.ArgumentParser) -> None:
    """Makes them obstacles, where argparse would exit before any other is found."""
    parse = parser.parse_known_args

    def parse_all(args: Sequence[str] | None = None, namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        obstacles = []
        while True:
            try:
                parsed, unknown = parse(words, namespace)
            except argparse.ArgumentError as error:
                typed = _take_out(words, (error.argument_name or "").split("/")) or parser.error(str(error))
                obstacles.append(f"{typed}: {_without_pydantics_frame(error.message)}. Change it, or leave it out.")
                continue
            obstacles += [_unknown(each, parser) for each in re.split(" (?=-)", " ".join(unknown)) if each]
            parsed.bad_flags = obstacles
            return parsed, []

    parser.exit_on_error = False
    vars(parser)["parse_known_args"] = parse_all


def _take_out(words: list[str], spellings: list[str]) -> str | None:
    """Removes a flag and its values, and gives them."""
    for place, word in enumerate(words):
        if word.partition("=")[0] in spellings:
            values = list(itertools.takewhile(lambda each: not re.match("-[-a-z]", each), words[place + 1 :]))
            del words[place : place + 1 + len(values)]
            return " ".join((word, *values))
    return None


def _without_pydantics_frame(message: str) -> str:
    problem = re.search(r"Value error, (.*?) \[type=", message, re.DOTALL)
    return " ".join((problem[1] if problem else message).split()).rstrip(".")


def _unknown(words: str, parser: argparse.ArgumentParser) -> str:
    known = [flag for flag in parser._option_string_actions if flag not in _RETIRED]
    near = difflib.get_close_matches(re.split("[ =]", words)[0], known, 1, cutoff=0.85)
    return f"{words}: vllm serve has no such flag. Leave it out{f', or write {near[0]}' if near else ''}."
