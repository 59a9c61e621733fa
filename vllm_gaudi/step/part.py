"""The seam for state that is kept for each request."""

from typing import Protocol

from vllm_gaudi.step.types import Request


class Part(Protocol):
    """The one owner of some state, which it keeps by row. The prepare stage tells it when a row changes hands."""

    def admit(self, row: int, request: Request) -> None: ...

    def release(self, row: int) -> None: ...
