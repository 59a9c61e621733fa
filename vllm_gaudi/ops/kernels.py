"""Defines which fused kernels, and which limits, each Gaudi generation and software version has."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    """Holds the fused kernels to use, and a card's other quick paths. The default is none: plain torch."""

    sdpa: bool = False
    rms_norm: bool = False
    rotary: bool = False
    moe: bool = False
    experts_per_call: int | None = None  # None: no known limit
    # `kernels_for` leaves these off, since only the installed bridge can say whether it has them.
    sdpa_slices: bool = False
    l2_norm: bool = False
    clamped_moe: bool = False
    mxfp4_moe: bool = False
    fp8_gemm: bool = False
    fp8_block_gemm: bool = False
    fp8_moe: bool = False
    fp8_block_moe: bool = False
    int4: bool = False
    int4_moe: bool = False
    moe_tuning: bool = False
    fp8_attention: bool = False
    # Only our own runner has these.
    gathered_experts: bool = False
    in_place_decode: bool = False
    shared_prefix: bool = False
    expanded_latent: bool = False
    gathered_adapters: bool = False
    sortless_filter: bool = False
    in_place_state: bool = False


# (generations, oldest software, kernels); the first row that fits wins. Sources are in docs/unproven.md.
_TABLE = (
    (("GAUDI2", "GAUDI3"), (1, 24), Kernels(sdpa=True, rms_norm=True, rotary=True, moe=True)),
    (("GAUDI2", "GAUDI3"), (1, 19), Kernels(sdpa=True, rms_norm=True, rotary=True, moe=True, experts_per_call=64)),
)
# The torch release that each Gaudi software release is built for.
_TORCH = {
    (1, 19): "2.5",
    (1, 21): "2.6",
    (1, 22): "2.7",
    (1, 23): "2.9",
    (1, 24, 0): "2.10",
    (1, 24, 1): "2.11",
    (1, 24, 2): "2.13",
    (1, 24, 3): "2.14",
}


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version))


def kernels_for(generation: str, software: str) -> Kernels:
    """Looks up `torch.hpu.get_device_name()` and the version of habana-torch-plugin. Unknown ones get plain torch."""
    for generations, oldest, kernels in _TABLE:
        if generation.upper().startswith(generations) and version_numbers(software) >= oldest:
            return kernels
    return Kernels()


def largest_fp8(generation: str) -> float:
    """An unknown generation gets the range that suits both."""
    return 448.0 if generation.upper().startswith("GAUDI3") else 240.0


def takes_block_scales(software: str) -> bool:
    """Says whether `fp8_gemm_v2` takes a scale for each block. Its schema is the same either way."""
    return version_numbers(software) >= (1, 24)


def writes_in_place(software: str) -> bool:
    """Says whether a graph can read a buffer and write to it without a copy of the whole.

    Software 1.19 lacks the pass for that, and 1.24 has it. We have no source for the releases between.
    """
    return version_numbers(software) >= (1, 24)


def survives_clamped_moe(generation: str) -> bool:
    """The 16-bit kernel for experts with biases overflows the instruction cache of Gaudi 2, and faults the card."""
    return not generation.upper().startswith("GAUDI2")


def torch_for(software: str) -> str | None:
    """Gives the torch major.minor that a version of habana-torch-plugin needs, if known."""
    for release, torch in _TORCH.items():
        if version_numbers(software)[: len(release)] == release:
            return torch
    return None
