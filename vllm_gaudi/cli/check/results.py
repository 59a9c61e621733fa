"""Defines one line of the report, and the table that such lines make."""

import sys
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from vllm_gaudi.errors import StartupError

Status = Literal["ok", "warn", "FAIL", "skip"]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    advice: str = ""

    def line(self) -> str:
        line = f"{self.name:<24}{self.status:<6}{self.detail}"
        return f"{line}\n{'':<30}{self.advice}" if self.advice else line


HEADER = f"{'CHECK':<24}{'STATE':<6}DETAIL"


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def compared(name: str, error: float, tolerance: float, advice: str) -> Result:
    right = error <= tolerance  # false for NaN too
    detail = f"off by {error:.2%} of the largest value; {tolerance:.0%} is allowed"
    return Result(name, "ok" if right else "FAIL", detail, "" if right else advice)


def failure(name: str, error: BaseException, advice: str = "") -> Result:
    if isinstance(error, ValidationError):  # its text would quote the whole of vLLM's config
        detail = "; ".join(problem["msg"].removeprefix("Value error, ") for problem in error.errors())
    else:
        detail = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
    return Result(name, "FAIL", " ".join(detail.split())[:600], advice)
