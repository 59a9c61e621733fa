"""One line of the report, and the table that such lines make."""

from dataclasses import dataclass
from typing import Literal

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


HEADER = f"{'CHECK':<24}{'':<6}DETAIL"


def failure(name: str, error: BaseException, advice: str = "") -> Result:
    return Result(name, "FAIL", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}", advice)
