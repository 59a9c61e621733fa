"""Defines the error that start-up raises for things an operator can fix."""

from collections.abc import Mapping

NO_VLLM = (
    "vLLM is not installed. On Gaudi, run `make install` in a clone of vllm-gaudi; "
    "without a card, install this package with its extra, as vllm-gaudi[vllm]."
)
UNQUANTIZED_CACHE = "For an unquantized cache, pass --dtype bfloat16 --kv-cache-dtype bfloat16."


_OUT_OF_MEMORY = (
    "out of memory",
    "allocation failed",
    "workspace allocation",
    "failed to allocate",
    "can't allocate memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    """torch and the bridge raise a plain RuntimeError, so for them this goes by the message."""
    has_the_words = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return has_the_words or isinstance(error, MemoryError)


class StartupError(RuntimeError):
    """The server cannot start as asked. The message says what to change."""


class NoRoomError(StartupError):
    """The same server would start on a device with more memory."""


class Unsupported(StartupError):
    """Its arguments are the features. Each names in brackets the flags that ask for it, or else a way around it."""

    def __str__(self) -> str:
        return f"vllm_gaudi does not support {'; '.join(self.args)} yet."


def unsupported(feature: str) -> StartupError:
    return Unsupported(feature)


def refuse_any(asked: Mapping[str, object]) -> None:
    """Raises one error that names every feature whose value is true."""
    if found := [feature for feature, wanted in asked.items() if wanted]:
        raise Unsupported(*found)
