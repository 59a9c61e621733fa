"""Defines how quick the cards are. docs/estimate.md has the sources, and how the calibration is made."""

from typing import NamedTuple

import torch

from vllm_gaudi.ops.fp8 import FP8


class Rates(NamedTuple):
    memory: float  # bytes a second, at the 85% of the peak that Intel's compiler assumes
    flops: dict[torch.dtype, float]  # of the matrix engines. Only those of bfloat16 have been measured.
    lanes: float  # vector operations a second on 16 bits
    on_chip: float  # bytes of a result that need not go through the memory: a quarter of the SRAM
    link: float  # bytes a second to each other card


RATES = {
    "gaudi2": Rates(
        memory=2.09e12,
        flops={torch.bfloat16: 410e12, torch.float16: 410e12, FP8: 800e12, torch.float32: 70e12},
        lanes=5.5e12,
        on_chip=12e6,
        link=37.5e9,
    ),
    "gaudi3": Rates(
        memory=3.13e12,
        flops={torch.bfloat16: 1241e12, torch.float16: 340e12, FP8: 1400e12, torch.float32: 170e12},
        lanes=14.3e12,
        on_chip=24e6,
        link=75e9,
    ),
}

# Others have measured these on Gaudi 2.
KERNEL_SECONDS = 1.2e-6  # before each kernel
COLLECTIVE_SECONDS = 20e-6
UNTUNED_EXPERTS = 1.22  # times as long without the kernel's tuning arguments
MXFP4_LANES = 60  # for each weight of an expert that is used

LAUNCH_SECONDS = 50e-6  # of the host. Hardly any published speed depends on it.

# vLLM's scheduling and output processing, timed beside the stand-in.
STEP_SECONDS = 0.5e-3
REQUEST_SECONDS = 15e-6


class Calibration(NamedTuple):
    slowdown: float  # of the times that are reckoned for the memory, the vector engines and the links
    expert_seconds: float  # in each call of the fused kernel, for each expert that it holds, used or not


# `make bench ARGS=calibration` gives these two.
CALIBRATION = Calibration(slowdown=1.15, expert_seconds=2.5e-6)
PUBLISHED_OVER_ESTIMATED = (0.5, 2.0)  # the least and the most, among the models that the calibration has not seen
