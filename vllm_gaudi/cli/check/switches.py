"""Names, in a line of the report, the variable that turns the line's kernel off."""

from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.config.fused_kernels import FUSED_KERNELS
from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.device.base import Device


def skipped(line: str, kernel: str, device: Device) -> Result:
    """Gives the line of a fused kernel that the device does not use."""
    if kernel in current_settings().kernels_turned_off:
        return Result(line, "skip", f"{FUSED_KERNELS[kernel].variable} is off")
    return Result(line, "skip", f"not offered on this {device.type}")


def way_around(kernel: str) -> str:
    return f"Set {FUSED_KERNELS[kernel].variable}=0 to do without it."
