"""Stops checking a list in a request at its first bad entry, and keeps the refusal short.

FastAPI collects every error of every entry, each with its input, and vLLM 0.26.0 prints them all.
"""

import functools
import reprlib

from fastapi._compat import ModelField
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator

from vllm_gaudi.plugin.patches.patch import Original, patch

_MOST_ERRORS = 8
_MOST_CHARACTERS = 300
_COLLECTIONS = ("list", "dict", "set", "tuple")
_NOT_SCHEMAS = ("default", "metadata", "serialization")

Place = tuple[int | str, ...]


@patch("fastapi._compat:ModelField.validate")
def validate(
    original: Original, field: ModelField, value: object, values: object = None, *, loc: Place = ()
) -> tuple[object, list[dict[str, object]]]:
    try:
        return _quick_to_fail(field._type_adapter).validate_python(value, from_attributes=True), []
    except ValidationError as error:
        return None, [_shortened(details, loc) for details in error.errors(include_url=False)[:_MOST_ERRORS]]


@functools.cache
def _quick_to_fail(adapter: TypeAdapter) -> SchemaValidator:
    return SchemaValidator(_failing_fast(adapter.core_schema), _use_prebuilt=False)  # type: ignore[arg-type]


def _failing_fast(schema: object) -> object:
    if isinstance(schema, list | tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    kind = schema.get("type")
    is_node = isinstance(kind, str)  # otherwise its keys are the names of fields
    copied = {key: value if is_node and key in _NOT_SCHEMAS else _failing_fast(value) for key, value in schema.items()}
    return {**copied, "fail_fast": True} if kind in _COLLECTIONS else copied


def _shortened(details: ErrorDetails, outer_place: Place) -> dict[str, object]:
    place = [part[:_MOST_CHARACTERS] if isinstance(part, str) else part for part in details["loc"]]
    short: dict[str, object] = {
        "type": details["type"],
        "loc": (*outer_place, *place),
        "msg": details["msg"][: 3 * _MOST_CHARACTERS],
        "input": reprlib.repr(details["input"])[:_MOST_CHARACTERS],
    }
    cause = details.get("ctx", {}).get("error")
    if len(str(cause)) <= 3 * _MOST_CHARACTERS and cause is not None:  # vLLM reads the parameter's name from it
        short["ctx"] = {"error": cause}
    return short
