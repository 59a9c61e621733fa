"""Drops lines of vLLM's log that are not true here. This module is light, since it is needed while vLLM is imported."""

import logging


def _blames_the_user_for_inductor(record: logging.LogRecord) -> bool:
    """The platform turns vLLM's compiling off, since the runner compiles."""
    return str(record.msg).startswith("Inductor compilation was disabled")


def _misses_torchcodec(record: logging.LogRecord) -> bool:
    """0.36.0 says that this optional package "is installed but failed to import" where none is installed."""
    return any(isinstance(each, ModuleNotFoundError) and each.name == "torchcodec" for each in record.args or ())


def _takes_a_load_target_for_a_weight(record: logging.LogRecord) -> bool:
    """A quantized layer's load target is of bytes and holds nothing, so a weight need not have its type."""
    return "into parameter with dtype" in str(record.msg) and record.getMessage().endswith("torch.uint8")


def _falls_back_from_torchcodec(record: logging.LogRecord) -> bool:
    """0.36.0 warns of this for each file, though its own audio extra does not have that package."""
    return str(record.msg).startswith("torchcodec unavailable")


_UNTRUE = {
    "vllm.config.vllm": _blames_the_user_for_inductor,
    "vllm.model_executor.models.utils": _takes_a_load_target_for_a_weight,
    "vllm.multimodal.media.audio": _falls_back_from_torchcodec,
    "vllm.utils.import_utils": _misses_torchcodec,
}


def _is_true(record: logging.LogRecord) -> bool:
    return not _UNTRUE[record.name](record)


def drop_untrue_lines() -> None:
    for name in _UNTRUE:
        logging.getLogger(name).addFilter(_is_true)
