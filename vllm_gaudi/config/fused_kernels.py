"""Defines the one table of a card's fused kernels and other quick paths.

The settings, the card, `plan` and `check` all read it.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from vllm_gaudi.ops.fp8 import bridge_offers
from vllm_gaudi.ops.kernels import Kernels, kernels_for, survives_clamped_moe, takes_block_scales, writes_in_place
from vllm_gaudi.ops.moe import bridge_offers_tuning
from vllm_gaudi.ops.prefill_attention import SoftmaxMode
from vllm_gaudi.ops.sliced_attention import bridge_offers_slices


class CardSetup(NamedTuple):
    generation: str
    software: str
    softmax_mode: SoftmaxMode


Probe = Callable[[CardSetup], bool]


class FusedKernel(NamedTuple):
    variable: str  # turns it off, which is a card owner's way around a bad kernel
    is_offered: Probe
    needs: str | None = None  # an earlier kernel of the table, without which it is off too


def _known(name: str) -> Probe:
    return lambda card: getattr(kernels_for(card.generation, card.software), name)


def _op(name: str, overload: str = "default") -> Probe:
    """Asks the bridge, since we have no source for the release that brought this op."""
    return lambda card: bridge_offers(name, overload)


def _experts(overload: str) -> Probe:
    return _op("mixture_of_experts", overload)


def _slices(card: CardSetup) -> bool:
    return bridge_offers_slices(card.softmax_mode)


def _block_products(card: CardSetup) -> bool:
    return takes_block_scales(card.software)


def _experts_with_biases(card: CardSetup) -> bool:
    return survives_clamped_moe(card.generation) and bridge_offers("mixture_of_experts", "bias_fused_weights")


def _tuning(card: CardSetup) -> bool:
    return bridge_offers_tuning()


def _writes_in_place(card: CardSetup) -> bool:
    return writes_in_place(card.software)


def _always(card: CardSetup) -> bool:
    return True


# By their fields in `Kernels`.
FUSED_KERNELS = {
    "sdpa": FusedKernel("VLLM_GAUDI_FUSED_SDPA", _known("sdpa")),
    "sdpa_slices": FusedKernel("VLLM_GAUDI_FUSED_SDPA_SLICES", _slices, "sdpa"),
    "rms_norm": FusedKernel("VLLM_GAUDI_FUSED_RMS_NORM", _known("rms_norm")),
    "rotary": FusedKernel("VLLM_GAUDI_FUSED_ROTARY", _known("rotary")),
    "l2_norm": FusedKernel("VLLM_GAUDI_FUSED_L2_NORM", _op("l2_norm")),
    "moe": FusedKernel("VLLM_GAUDI_FUSED_MOE", _known("moe")),
    "clamped_moe": FusedKernel("VLLM_GAUDI_FUSED_CLAMPED_MOE", _experts_with_biases, "moe"),
    "mxfp4_moe": FusedKernel("VLLM_GAUDI_FUSED_MXFP4_MOE", _experts("bias_mxfp4_fused_weights"), "moe"),
    "fp8_gemm": FusedKernel("VLLM_GAUDI_FUSED_FP8_GEMM", _op("fp8_gemm_v2")),
    "fp8_block_gemm": FusedKernel("VLLM_GAUDI_FUSED_FP8_BLOCK_GEMM", _block_products, "fp8_gemm"),
    "fp8_moe": FusedKernel("VLLM_GAUDI_FUSED_FP8_MOE", _experts("fp8_fused_weights_dynamic"), "moe"),
    "fp8_block_moe": FusedKernel("VLLM_GAUDI_FUSED_FP8_BLOCK_MOE", _experts("fp8_fused_weights_blockwise"), "fp8_moe"),
    "int4": FusedKernel("VLLM_GAUDI_FUSED_INT4", _op("convert_from_uint4")),
    "int4_moe": FusedKernel("VLLM_GAUDI_FUSED_INT4_MOE", _experts("int4_fused_weights"), "moe"),
    "moe_tuning": FusedKernel("VLLM_GAUDI_MOE_TUNING", _tuning, "moe"),
    "fp8_attention": FusedKernel("VLLM_GAUDI_FP8_ATTENTION", _always, "fp8_gemm"),
    "gathered_experts": FusedKernel("VLLM_GAUDI_GATHER_EXPERTS", _always),
    "in_place_decode": FusedKernel("VLLM_GAUDI_IN_PLACE_DECODE", _writes_in_place),
    "shared_prefix": FusedKernel("VLLM_GAUDI_SHARED_PREFIX", _always),
    "expanded_latent": FusedKernel("VLLM_GAUDI_EXPAND_LATENT", _always, "sdpa_slices"),
    "gathered_adapters": FusedKernel("VLLM_GAUDI_GATHER_ADAPTERS", _always),
    "sortless_filter": FusedKernel("VLLM_GAUDI_SORTLESS_FILTER", _always),
    "in_place_state": FusedKernel("VLLM_GAUDI_IN_PLACE_STATE", _writes_in_place),
}


def choose_kernels(card: CardSetup, turned_off: Collection[str]) -> Kernels:
    """Gives each kernel that the card offers, unless its name is among those that are turned off."""
    chosen: dict[str, bool] = {}
    for name, kernel in FUSED_KERNELS.items():
        has_what_it_needs = kernel.needs is None or chosen[kernel.needs]
        chosen[name] = name not in turned_off and has_what_it_needs and kernel.is_offered(card)
    return replace(kernels_for(card.generation, card.software), **chosen)
