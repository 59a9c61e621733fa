"""Defines what an adopter is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_gaudi.device.base import Device


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class Adopter:
    """Changes layers of exactly these types. A subclass may mean something else, so it is not claimed.

    Types are named and not imported, because importing some takes seconds that other models should not pay.
    """

    types: tuple[str, ...]
    adopt: Callable[[Any, Device], None]
