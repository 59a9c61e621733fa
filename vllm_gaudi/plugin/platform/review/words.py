"""Finds the flags and variables that a message is about, and writes them as the operator has."""

import dataclasses
import os
import re
import shlex
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

FLAG = r"--[a-z0-9][a-z0-9-]*"
VARIABLE = r"\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b"
_NAMES_OF_THE_MODEL = ("model", "tokenizer")
_MOST_CHARACTERS = 80  # of a value


class Named(NamedTuple):
    fields: list[str]  # of the engine's arguments
    variables: list[str]


def named_in(text: str, flags: "EngineArgs") -> Named:
    """Gives those that the operator has set."""
    fields = [flag.removeprefix("--").replace("-", "_") for flag in re.findall(FLAG, text)]
    return Named([name for name in dict.fromkeys(fields) if is_set(flags, name)], variables_in(text))


def meant_by_vllm(text: str, flags: "EngineArgs") -> Named:
    found = [name for name in typed_fields(flags) if mentions(text, name)]
    whole = [name for name in found if not any(other.endswith(f"_{name}") for other in found)]  # as in kv_cache_dtype
    return Named(whole, variables_in(text))


def mentions(text: str, field: str) -> bool:
    """vLLM writes a field's name with dashes, underscores or spaces."""
    return f" {field.replace('_', ' ')} " in f" {re.sub('[^a-z0-9]+', ' ', text.lower())} "


def typed_fields(flags: "EngineArgs") -> list[str]:
    names = (field.name for field in dataclasses.fields(flags))
    return [name for name in names if name not in _NAMES_OF_THE_MODEL and is_set(flags, name)]


def variables_in(text: str) -> list[str]:
    return [name for name in dict.fromkeys(re.findall(VARIABLE, text)) if os.environ.get(name)]


def default_of(flags: "EngineArgs", name: str) -> object:
    (field,) = (field for field in dataclasses.fields(flags) if field.name == name)
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def is_set(flags: "EngineArgs", name: str) -> bool:
    is_field = any(field.name == name for field in dataclasses.fields(flags))
    return is_field and getattr(flags, name) not in (None, default_of(flags, name))


def typed(named: Named, flags: "EngineArgs") -> str:
    variables = [f"{name}={shlex.quote(os.environ[name])}" for name in named.variables]
    return " ".join([*variables, *(as_flag(name, getattr(flags, name)) for name in named.fields)])


def as_flag(name: str, value: object) -> str:
    """A value that was typed as JSON is left out."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, str | int | float) and len(str(value)) <= _MOST_CHARACTERS:
        return f"--{flag} {shlex.quote(str(value))}"
    return f"--{flag}"
