"""Carries the cause of a failed start from the engine's processes to the one that the user watches."""

import errno
import os
import tempfile
import weakref
from argparse import Namespace
from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from vllm_gaudi.errors import NoRoomError, StartupError

_FILE = "GAUDI_START_FAILURE_FILE"  # a variable, which the engine's processes inherit
_REFUSED = "refused\n"
_ALREADY_SAID = "The engine did not start. The log above has the details: "
_PLANNER_WORDS = ("KV cache", "cache blocks")  # for too little memory, and for none
_PLANNER_ADVICE = "On the CPU, or if --kv-cache-memory-bytes is set, raise that flag: the utilization is then not read."


def refusal_in(error: BaseException) -> str | None:
    """Gives its message, if that is all that an operator needs: ours, or vLLM's for bad flags or too small a cache."""
    error = getattr(error, "cause", None) or error  # Ray's wrapper has the worker's traceback in its text
    if isinstance(error, ValidationError):  # its text would quote the whole of vLLM's config
        return "; ".join(describe(problem) for problem in error.errors())
    if isinstance(error, StartupError):
        return str(error)
    return f"{error} {_PLANNER_ADVICE}" if lacks_room(error) else None


def mistake_in(error: BaseException, args: Namespace) -> str | None:
    """Gives a message for a port or a name among the arguments of `vllm serve` that cannot be had."""
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return f"{args.uds or f'Port {args.port}'} is in use. Stop what listens there, or pass another --port or --uds."
    causes = (error, error.__cause__)  # transformers wraps the hub's errors
    if any(isinstance(cause, HfHubHTTPError | HFValidationError | LocalEntryNotFoundError) for cause in causes):
        return (
            f"{args.model}, or something else that the flags name, is neither a folder here nor readable on the hub. "
            f"Check its spelling, and HF_TOKEN if it is gated. The hub's client says: {' '.join(str(error).split())}"
        )
    return None


def lacks_room(error: BaseException) -> bool:
    from_planner = isinstance(error, ValueError) and any(words in str(error) for words in _PLANNER_WORDS)
    return isinstance(error, NoRoomError) or from_planner


def describe(problem: ErrorDetails) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message


def expect_failure(owner: object) -> None:
    """Makes the file for a cause, before the engine is started. The file lasts as long as `owner`."""
    descriptor, name = tempfile.mkstemp(prefix="vllm-gaudi-start-")
    os.close(descriptor)
    os.environ[_FILE] = name
    weakref.finalize(owner, Path(name).unlink, missing_ok=True)


def _file() -> Path | None:
    """Gives the file for a cause, or None on another machine."""
    path = Path(os.environ.get(_FILE, ""))
    return path if path.is_file() else None


def report(error: BaseException) -> bool:
    """Keeps only the first error, since the others follow from it, and says whether that was a refusal."""
    if not (file := _file()):
        return False
    if not file.read_text():
        refusal = refusal_in(error)
        file.write_text(f"{_REFUSED}{refusal}" if refusal else f"{_ALREADY_SAID}{type(error).__name__}: {error}")
    return file.read_text().startswith(_REFUSED)


def reported() -> StartupError | None:
    file = _file()
    cause = file.read_text().removeprefix(_REFUSED) if file else ""
    return StartupError(cause) if cause else None
