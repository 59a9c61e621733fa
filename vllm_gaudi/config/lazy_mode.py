"""Keeps the bridge out of lazy mode, in which it has no torch.compile."""

import os
import sys

LAZY_MODE = "PT_HPU_LAZY_MODE"
_TYPED = "GAUDI_TYPED_LAZY_MODE"  # a variable, so that the processes that a server starts know it too
_NO = ("", "0", "f", "false", "n", "no", "off")


def leave_lazy_mode() -> None:
    """The bridge reads its mode once, as it is imported. In lazy mode, torch does not import it by itself."""
    if os.environ.get(LAZY_MODE, "0") != "0" and "habana_frameworks.torch" not in sys.modules:
        os.environ[_TYPED] = os.environ[LAZY_MODE]
        os.environ[LAZY_MODE] = "0"


def typed_lazy_mode() -> str | None:
    """Gives the operator's value, if that asks for lazy mode."""
    typed = os.environ.get(_TYPED, os.environ.get(LAZY_MODE, ""))
    return None if typed.strip(" '\"").lower() in _NO else typed
