"""Says which device to take."""

import importlib

import torch

from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.bridge import bridge_installed
from vllm_gaudi.device.card import Card
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.errors import StartupError

_USE_CPU = "To serve on the CPU instead, pass --device cpu or set VLLM_GAUDI_DEVICE=cpu."


def open_device(settings: Settings) -> Device:
    return Card(settings) if choose_device(settings) == "hpu" else Cpu()


def choose_device(settings: Settings) -> str:
    """Answers "hpu" or "cpu", without claiming a card. A machine meant to have one never falls back silently."""
    if settings.device == "cpu" or (settings.device == "auto" and not bridge_installed()):
        return "cpu"
    if not bridge_installed():
        raise StartupError(
            "The device hpu needs a Gaudi card and Intel's habana-torch-plugin, which is not installed. "
            f"Install the Gaudi software or use Intel's Gaudi container. {_USE_CPU}"
        )
    try:
        bridge = importlib.import_module("habana_frameworks.torch")
        available = bridge.hpu.is_available()
        lazy = importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy()
    except Exception as error:
        raise StartupError(
            f"habana-torch-plugin is installed but does not load ({type(error).__name__}: {error}). "
            f"It must match the installed torch {torch.__version__} and the driver; reinstall it. {_USE_CPU}"
        ) from None
    if lazy:
        raise StartupError(
            "This process imported habana_frameworks in lazy mode before vLLM, and we need compile mode. "
            "Set PT_HPU_LAZY_MODE=0."
        )
    if not available:
        raise StartupError(
            "habana-torch-plugin finds no Gaudi card. Check that hl-smi lists one, and that a container runs with "
            f"--runtime=habana. {_USE_CPU}"
        )
    return "hpu"
