"""Drops vLLM's warning that the user has turned Inductor off.

Target: the logger of `vllm.config.vllm`.
Reason: the platform turns vLLM's compiling off, since the runner compiles. The user had no part in that.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM warns only of the user's own setting.
"""

import logging


def apply() -> None:
    logging.getLogger("vllm.config.vllm").addFilter(_is_true)


def _is_true(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Inductor compilation was disabled")
