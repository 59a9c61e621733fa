"""Serves what QUANT_CONFIG and `--quantization inc` ask of Intel's plugin, with our own FP8."""

from typing import TYPE_CHECKING, Any

from vllm_gaudi.config.inc import IncConfig
from vllm_gaudi.config.inc_measurements import Measured, read_measurements
from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs


def asks_for_inc(flags: "EngineArgs") -> bool:
    return flags.quantization == "inc" or (flags.quantization is None and current_settings().quant_config is not None)


def attach_inc(config: "VllmConfig", inc: IncConfig) -> None:
    """The files are read here, since a worker's machine may lack them."""
    served: Any = config.quant_config
    served.inc = inc
    if config.cache_config.cache_dtype in FP8_CACHES:
        layers = config.model_config.get_total_num_hidden_layers()
        unused = Measured({}, "the file's scale_method takes no measurements")
        served.measured = read_measurements(inc.dump_stats_path, layers) if inc.uses_measurements else unused


def notes_on_inc(flags: "EngineArgs", config: "VllmConfig") -> list[str]:
    path = current_settings().quant_config
    if not (path or flags.quantization == "inc"):
        return []
    words = " ".join([f"QUANT_CONFIG={path}"] * bool(path) + ["--quantization inc"] * (flags.quantization == "inc"))
    if config.model_config.model_arch_config.quantization_config:
        weights = "The checkpoint is quantized already, and its weights are served as they are."
    else:
        which = "The layers that the file selects are" if path else "The layers are"
        weights = (
            f"{which} rounded to FP8 as they load, with a scale for each channel, and their inputs with one for each "
            "token. Routers and the output head are not. Intel's library is not used."
        )
    notes = [f"{words}: {weights}"]
    if config.cache_config.cache_dtype in FP8_CACHES:
        notes.append(f"--kv-cache-dtype {config.cache_config.cache_dtype}: {_on_scales(config)}")
    return notes


def _on_scales(config: "VllmConfig") -> str:
    measured: Measured | None = getattr(config.quant_config, "measured", None)
    if measured and measured.scales:
        return f"The cache's scales are the measured ones in {len(measured.scales)} layers, from {measured.account}."
    cause = measured.account if measured else "no QUANT_CONFIG names measurements"
    return f"The cache's scales are the checkpoint's, or else 1, since {cause}."
