"""vLLM declares many values loosely, since it settles them late. These assert that it has, and give the narrow type."""

from typing import TYPE_CHECKING, TypeVar

import torch

if TYPE_CHECKING:
    from vllm.config import ModelConfig

Value = TypeVar("Value")


def present(value: Value | None) -> Value:
    assert value is not None, "vLLM has not set a value that it should have by now"
    return value


def of_type(value: object, kind: type[Value]) -> Value:
    assert isinstance(value, kind), f"vLLM gave a {type(value).__name__} for a {kind.__name__}"
    return value


def dtype_of(model_config: "ModelConfig") -> torch.dtype:
    return of_type(model_config.dtype, torch.dtype)
