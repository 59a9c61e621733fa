"""Defines every environment variable that the plugin obeys, as one validated model."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

from vllm_gaudi.config.fused_kernels import FUSED_KERNELS
from vllm_gaudi.errors import StartupError

AXES = ("PROMPT_BS", "PROMPT_QUERY", "PROMPT_SEQ", "PROMPT_CTX", "DECODE_BS", "DECODE_BLOCK")
BOUNDS = ("MIN", "STEP", "MAX", "PAD_MAX", "PAD_PERCENT")
RANGE_VARIABLES = tuple(f"VLLM_{axis}_BUCKET_{bound}" for axis in AXES for bound in BOUNDS)
KERNEL_VARIABLES = tuple(kernel.variable for kernel in FUSED_KERNELS.values())
_NOT_A_SWITCH = "write true or false, yes or no, on or off, 1 or 0"
QUOTES = ("''", '""', "“”", "‘’")


def _module_ids(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lower() == "all":
        return ()
    ids = [part.strip() for part in value.rstrip(", ").split(",")]
    if len(set(ids)) < len(ids):
        raise ValueError("a module is listed twice")
    return ids


def _whole_number(value: str) -> str:
    if not (value.isascii() and value.isdigit()):  # 1.000 is a thousand to some and one to others
        raise ValueError("write a whole number with digits only")
    return value


Count = Annotated[int, BeforeValidator(_whole_number)]
Lowercase = BeforeValidator(str.lower)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    device: Annotated[Literal["auto", "hpu", "cpu"], Lowercase] = Field("auto", alias="VLLM_GAUDI_DEVICE")
    delayed_sampling: bool = Field(True, alias="VLLM_DELAYED_SAMPLING")
    zero_residual: bool = Field(True, alias="VLLM_GAUDI_ZERO_RESIDUAL")
    softmax: Annotated[Literal["default", "fast", "fp32"], Lowercase] = Field("default", alias="VLLM_GAUDI_SOFTMAX")
    round_blocks_again: bool = Field(False, alias="VLLM_HPU_FORCE_CHANNEL_FP8")
    dequantize: bool = Field(False, alias="VLLM_GAUDI_DEQUANTIZE")
    expert_adapters: bool | None = Field(None, alias="VLLM_GAUDI_EXPERT_ADAPTERS")
    trained_tables: bool = Field(False, alias="VLLM_GAUDI_TRAINED_TABLES")
    skip_warmup: bool = Field(False, alias="VLLM_SKIP_WARMUP")
    full_warmup: bool = Field(False, alias="VLLM_FULL_WARMUP")
    quick_warmup: bool = Field(False, alias="VLLM_GAUDI_QUICK_WARMUP")
    verify_replay: bool = Field(False, alias="VLLM_GAUDI_VERIFY_REPLAY")
    stall_seconds: float = Field(60.0, gt=0, alias="VLLM_GAUDI_STALL_SECONDS")
    reserved_memory: float = Field(0.0, ge=0, lt=1, alias="VLLM_GRAPH_RESERVED_MEM")
    snapshot_share: float = Field(0.25, gt=0, lt=1, alias="VLLM_GAUDI_SNAPSHOT_SHARE")
    strategy: Annotated[Literal["exp", "lin", "pad"], Lowercase] | None = Field(None, alias="VLLM_BUCKETING_STRATEGY")
    exponential: bool | None = Field(None, alias="VLLM_EXPONENTIAL_BUCKETING")
    bucket_file: Path | None = Field(None, alias="VLLM_BUCKETING_FROM_FILE")
    modules: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_module_ids)] = Field(
        (), alias="HABANA_VISIBLE_MODULES"
    )
    quant_config: Path | None = Field(None, alias="QUANT_CONFIG")
    ranges: dict[str, Count] = Field(default_factory=dict)  # keyed by the names in RANGE_VARIABLES
    kernels: dict[str, bool] = Field(default_factory=dict)  # keyed by the names in KERNEL_VARIABLES

    @model_validator(mode="after")
    def _agree(self) -> "Settings":
        if self.skip_warmup and self.full_warmup:
            raise ValueError("VLLM_SKIP_WARMUP and VLLM_FULL_WARMUP contradict each other; unset one")
        if self.skip_warmup and self.quick_warmup:
            raise ValueError("VLLM_SKIP_WARMUP and VLLM_GAUDI_QUICK_WARMUP contradict each other; unset one")
        for name, value in self.ranges.items():
            if name.endswith("_STEP") and value == 0:
                raise ValueError(f"{name} must be at least 1")
            if name.endswith("_PAD_PERCENT") and value > 50:
                raise ValueError(f"{name} must be from 0 to 50")
            if name.endswith("_MIN") and value > self.ranges.get(top := name.replace("_MIN", "_MAX"), value):
                raise ValueError(f"{name} is above {top}")
            if value != self.ranges.get(new_name := name.replace("PROMPT_SEQ", "PROMPT_QUERY"), value):
                raise ValueError(f"{name} is the old name of {new_name}, and the two differ; unset one")
        return self

    @property
    def bucket_strategy(self) -> str | None:
        if self.exponential is None:
            return self.strategy
        return "exp" if self.exponential else "lin"

    @property
    def kernels_turned_off(self) -> set[str]:
        return {name for name, kernel in FUSED_KERNELS.items() if not self.kernels.get(kernel.variable, True)}

    @classmethod
    def variables(cls) -> tuple[str, ...]:
        of_fields = [field.alias for field in cls.model_fields.values() if field.alias]
        return (*of_fields, *KERNEL_VARIABLES, *RANGE_VARIABLES)

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Settings":
        """Validates the variables in `environ`. Spaces and quotes around a value are dropped; empty means unset."""
        values = {name: value for name in cls.variables() if (value := _unquote(environ.get(name, "")))}
        plain = dict(values)
        ranges = {name: plain.pop(name) for name in RANGE_VARIABLES if name in plain}
        kernels = {name: plain.pop(name) for name in KERNEL_VARIABLES if name in plain}
        try:
            return cls.model_validate({**plain, "ranges": ranges, "kernels": kernels})
        except ValidationError as error:
            problems = []
            for detail in error.errors():
                where = "".join(f"{name}={values[name]!r}: " for name in detail["loc"] if name in values)
                problem = _NOT_A_SWITCH if detail["type"] == "bool_parsing" else detail["msg"]
                problems.append(where + problem.removeprefix("Value error, "))
            raise StartupError("Bad setting. " + "; ".join(problems)) from None


def _unquote(value: str) -> str:
    value = value.strip()
    while len(value) > 1 and value[0] + value[-1] in QUOTES:
        value = value[1:-1].strip()
    return value


@functools.lru_cache(maxsize=1)
def _validated(values: tuple[tuple[str, str], ...]) -> Settings:
    return Settings.read(dict(values))


def current_settings() -> Settings:
    """Gives the process's settings. They are validated once, and again only if a variable has changed since."""
    return _validated(tuple((name, os.environ[name]) for name in Settings.variables() if name in os.environ))
