"""Keeps a prompt's logprobs when two outputs that wait for the client are merged.

Target: `RequestOutput.add`.
Reason: with `n` above 1, a choice's first output loses them to another choice's later one. A stream with `echo` and
`logprobs` then ends in a 500.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM merges that field.
"""

import functools
from typing import Any

from vllm.outputs import RequestOutput


def apply() -> None:
    original = vars(RequestOutput)["add"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def add(self: Any, next_output: Any, aggregate: bool) -> None:
        self.prompt_logprobs = self.prompt_logprobs or next_output.prompt_logprobs
        original(self, next_output, aggregate)

    add.gaudi_patch = True  # type: ignore[attr-defined]
    RequestOutput.add = add
