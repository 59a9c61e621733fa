"""Keeps a value of ours on an object of vLLM's, so that the two live equally long."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def companion(owner: object, name: str, make: Callable[[], Value]) -> Value:
    """Gives the owner's value of this name, which is made when it is first asked for."""
    attribute = f"gaudi_{name}"
    if attribute not in vars(owner):
        vars(owner)[attribute] = make()
    return vars(owner)[attribute]
