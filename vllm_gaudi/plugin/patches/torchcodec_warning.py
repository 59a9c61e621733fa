"""Drops vLLM's traceback about a torchcodec that "was found but failed to import", where none is installed.

Target: the logger of `vllm.utils.import_utils`. It warns while vLLM is imported, so `register_platform` applies this.
Reason: torchcodec is optional and Pillow decodes the images, yet every process would begin with a traceback.
Versions: 0.35.0.
Remove when: vLLM looks for the package before it looks for a module within it.
"""

import logging


def apply() -> None:
    logging.getLogger("vllm.utils.import_utils").addFilter(_is_true)


def _is_true(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, ModuleNotFoundError) and error.name == "torchcodec")
