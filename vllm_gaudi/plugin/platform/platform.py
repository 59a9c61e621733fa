"""Defines the platform that vLLM finds through the entry point."""

import argparse
import contextlib
import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.device.choose import choose_device
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.device.host import has_bfloat16
from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.platform import environment
from vllm_gaudi.plugin.platform.local_workers import note_local_replicas
from vllm_gaudi.plugin.platform.model_defaults import undo_defaults_for_gpus
from vllm_gaudi.plugin.platform.quantized import settle_quantization
from vllm_gaudi.plugin.platform.recipe_cache import RECIPE_CACHE, enable_recipe_cache
from vllm_gaudi.plugin.platform.review.parsing import USAGE, add_retired_flags, keep_bad_flags

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BLOCK_SIZE = 128
SHUTDOWN_SECONDS = 120  # for open requests to finish


class GaudiPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"  # until `choose` has found a card
    dist_backend = Cpu.collectives
    # vLLM's stray compiled helpers use dynamic shapes, which hpu_backend rejects. Within our graphs they are inlined.
    simple_compile_backend = "eager"
    ray_device_key = "HPU"
    device_control_env_var = "HABANA_VISIBLE_MODULES"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_HABANA_VISIBLE_MODULES"]  # noqa: RUF012
    additional_env_vars = [*environment.BRIDGE_DEFAULTS, RECIPE_CACHE]  # noqa: RUF012
    planned_device: type[Device] | None = None  # what `vllm-gaudi plan` puts in place of this machine's

    def __init__(self) -> None:
        environment.prepare_imports()
        with contextlib.suppress(StartupError):  # --help must work, and --device is yet to come; raised again later
            self.choose()

    @classmethod
    def choose(cls) -> None:
        environment.prepare_bridge()
        device = cls.planned_device or (Card if choose_device(current_settings()) == "hpu" else Cpu)
        cls.device_name = cls.device_type = device.type
        cls.dispatch_key = "CPU" if device is Cpu else "HPU"
        cls.dist_backend = device.collectives

    @classmethod
    def pre_register_and_update(cls, parser: argparse.ArgumentParser | None = None) -> None:
        """It is called with a parser while flags are declared, and without one just before the config is built."""
        if parser is not None:
            add_device_flag(parser)
            add_retired_flags(parser)
            if (parser.usage or "").startswith(USAGE):
                keep_bad_flags(parser)
            parser.set_defaults(shutdown_timeout=SHUTDOWN_SECONDS)
            return
        from vllm_gaudi.plugin import compat

        compat.require_tested_version()
        cls.choose()
        environment.prepare_vllm(cls.device_type)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE  # the runner compiles, layer by layer
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_gaudi.plugin.platform.refusals import refuse_unsupported
        from vllm_gaudi.plugin.platform.speculation import require_fitting_head

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_gaudi.plugin.worker.worker.GaudiWorker"
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = BLOCK_SIZE
        if not current_settings().delayed_sampling:
            vllm_config.scheduler_config.async_scheduling = False
        note_local_replicas(vllm_config)
        if vllm_config.model_config is not None:
            undo_defaults_for_gpus(vllm_config)
            refuse_unsupported(vllm_config)
            if vllm_config.speculative_config:
                require_fitting_head(vllm_config)
            settle_quantization(vllm_config)
            environment.allow_for_late_compiles(vllm_config)
            if cls.device_type == "hpu":
                enable_recipe_cache(vllm_config)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The size is settled already, since the buckets need it before the model loads."""

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device(cls.device_type)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """vLLM builds the method's config next. Ours are registered only now, since importing them takes seconds."""
        from vllm_gaudi.plugin.quantization.names import require_served

        require_served(quant)
        from vllm_gaudi.plugin.quantization.configs import register_configs

        register_configs()

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """Gives what --dtype auto may pick, best first. Any dtype can still be asked for by name."""
        return [torch.bfloat16, torch.float32] if self.device_type != "cpu" or has_bfloat16() else [torch.float32]

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return "vllm_gaudi.plugin.adopt.attention_backend.GaudiAttentionBackend"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name  # asking the bridge would claim a card for the front end

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """A process has one card, chosen before it is opened."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Sampling uses no generator on the device."""

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM is built without device code."""


class _DeviceFlag(argparse.Action):
    """vLLM drops the parsed value, so the choice travels in the environment, which workers inherit."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        os.environ["VLLM_GAUDI_DEVICE"] = value
        with contextlib.suppress(StartupError):  # the review lists it among any others
            GaudiPlatform.choose()


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    with contextlib.suppress(argparse.ArgumentError):  # the parser has it already
        parser.add_argument(
            "--device",
            action=_DeviceFlag,
            type=str.lower,
            choices=("auto", "hpu", "cpu"),
            default=argparse.SUPPRESS,
            help="Where to run: hpu (a Gaudi card), cpu, or auto (hpu if Intel's bridge is installed).",
        )
