"""Reads the file that QUANT_CONFIG names, by which Intel Neural Compressor is told what to round to FP8."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from vllm_gaudi.errors import StartupError

_MOST_BYTES = 1 << 20
_FIXED_SCALES = ("UNIT_SCALE", "HW_ALIGNED_SINGLE_SCALE")


class Layers(BaseModel):
    names: list[re.Pattern[str]] = []
    types: list[str] = []

    def has(self, name: str, types: Collection[str]) -> bool:
        return any(kind in self.types for kind in types) or any(pattern.search(name) for pattern in self.names)


class IncConfig(BaseModel):
    """Its other keys say how to choose scales, which we do in our own way."""

    mode: Annotated[str, BeforeValidator(lambda mode: str(mode).upper())]
    allowlist: Layers = Field(Layers(), validation_alias=AliasChoices("allowlist", "whitelist"))
    blocklist: Layers = Field(Layers(), validation_alias=AliasChoices("blocklist", "blacklist"))
    scale_method: str | dict[str, Any] = "MAXABS_HW"
    dynamic_quantization: bool = False
    dump_stats_path: str = "stats"

    def selects(self, name: str, types: Collection[str]) -> bool:
        allows_all = not (self.allowlist.names or self.allowlist.types)
        return (allows_all or self.allowlist.has(name, types)) and not self.blocklist.has(name, types)

    @property
    def uses_measurements(self) -> bool:
        return not self.dynamic_quantization and str(self.scale_method).upper() not in _FIXED_SCALES


def read_inc_config(path: Path) -> IncConfig:
    where = f"QUANT_CONFIG={path}:"
    try:
        with path.expanduser().open("rb") as file:
            config = IncConfig.model_validate(json.loads(file.read(_MOST_BYTES)))
    except OSError as error:
        raise StartupError(
            f"{where} The file cannot be read ({error.strerror}). FP8 needs no such file here: unset it, and "
            "--quantization inc or fp8 rounds every layer."
        ) from None
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise StartupError(f"{where} {'; '.join(problems)}. Mend the file, or unset it.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{where} It is not JSON of at most 1 MiB ({error}). Mend the file, or unset it.") from None
    if config.mode == "MEASURE":
        raise StartupError(
            f"{where} It asks for a measuring run, and none is needed here: activations get their scales as they are "
            'computed. Set its "mode" to "QUANTIZE", or unset it and pass --quantization fp8.'
        )
    if config.mode != "QUANTIZE":
        raise StartupError(f'{where} Its mode is {config.mode!r}. Set that to "QUANTIZE".')
    return config
