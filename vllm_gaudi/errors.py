"""The one error that start-up raises for things an operator can fix."""

from collections.abc import Mapping

UNQUANTIZED_CACHE = "For an unquantized cache, pass --dtype bfloat16 --kv-cache-dtype bfloat16."


class StartupError(RuntimeError):
    """The server cannot start as asked. The message says what to change."""


def unsupported(feature: str) -> StartupError:
    return StartupError(f"vllm_gaudi does not support {feature} yet.")


def refuse_any(asked: Mapping[str, object]) -> None:
    """Raise one error that names every feature whose value is true."""
    if found := [feature for feature, wanted in asked.items() if wanted]:
        raise unsupported("; ".join(found))
