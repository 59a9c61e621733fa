"""A Gaudi card."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device, Download
from vllm_gaudi.device.bridge import bridge_version, compile_options
from vllm_gaudi.ops import kernels_for
from vllm_gaudi.ops.fp8 import bridge_offers, fp8_limit
from vllm_gaudi.ops.kernels import PackedKernels, largest_fp8, survives_clamped_moe, takes_block_scales
from vllm_gaudi.ops.sliced_attention import bridge_offers_slices


class Card(Device):
    """Creating one claims a card, so only workers do."""

    type = "hpu"
    collectives = "hccl"
    compiles_per_shape = True
    fewest_rows = 8
    fewest_tokens = 64

    def __init__(self, settings: Settings) -> None:
        self.hpu = importlib.import_module("habana_frameworks.torch.hpu")
        for module in ("hpex.kernels", "hpex.normalization"):  # so that no graph imports them while it is traced
            importlib.import_module(f"habana_frameworks.torch.{module}")
        self._choose_kernels(self.hpu.get_device_name(), bridge_version() or "", settings)

    def _choose_kernels(self, generation: str, software: str, settings: Settings) -> None:
        self.generation = generation
        offered = kernels_for(generation, software)
        self.kernels = replace(
            offered,
            sdpa=offered.sdpa and settings.fused_sdpa,
            rms_norm=offered.rms_norm and settings.fused_rms_norm,
            rotary=offered.rotary and settings.fused_rotary,
            moe=offered.moe and settings.fused_moe,
        )

        def has_moe_form(overload: str) -> bool:
            return self.kernels.moe and bridge_offers("mixture_of_experts", overload)

        fp8_gemm = settings.fused_fp8_gemm and bridge_offers("fp8_gemm_v2")
        block_moe = settings.fused_fp8_moe and has_moe_form("fp8_fused_weights_blockwise")
        clamped_moe = survives_clamped_moe(generation) and has_moe_form("bias_fused_weights")
        self.packed_kernels = PackedKernels(
            fp8_gemm=fp8_gemm,
            fp8_block_gemm=settings.fused_fp8_block_gemm and fp8_gemm and takes_block_scales(software),
            fp8_block_moe=settings.fused_fp8_block_moe and block_moe,
            fp8_moe=settings.fused_fp8_moe and has_moe_form("fp8_fused_weights_dynamic"),
            int4=settings.fused_int4 and bridge_offers("convert_from_uint4"),
            mxfp4_moe=settings.fused_mxfp4_moe and has_moe_form("bias_mxfp4_fused_weights"),
            clamped_moe=settings.fused_clamped_moe and clamped_moe,
        )
        self.l2_form = "fused" if settings.fused_l2_norm and bridge_offers("l2_norm") else "eager"
        self.fp8_limit = fp8_limit(largest_fp8(generation))
        self.softmax_mode = "None" if settings.softmax == "default" else settings.softmax
        self.attends_in_slices = (
            self.kernels.sdpa and settings.fused_sdpa_slices and bridge_offers_slices(self.softmax_mode)
        )

    def compile(self, module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        backend: Any = torch._dynamo.lookup_backend("hpu_backend")
        return backend(module, example_inputs, options=compile_options())

    def download(self, tensor: Tensor) -> Download:
        copy = tensor.to("cpu", non_blocking=True)  # torch pins it, so it is complete once the event is
        return Download(copy, self.mark())

    def mark(self) -> Callable[[], None] | None:
        event = self.hpu.Event()
        event.record()
        return event.synchronize

    def synchronize(self) -> None:
        self.hpu.synchronize()

    def memory(self) -> tuple[int, int]:
        return self.hpu.mem_get_info()

    def peak_memory(self, work: Callable[[], None]) -> int:
        """The most bytes that `work` held at once beyond what it leaves allocated."""
        self.synchronize()
        self.hpu.reset_peak_memory_stats()
        work()
        self.synchronize()
        return self.hpu.max_memory_allocated() - self.hpu.memory_allocated()
