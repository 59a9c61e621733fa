"""Stands in for the bridge's fused kernels in a plan: each makes room for its result, and any known workspace."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def replace_the_bridges_kernels() -> None:
    """Replaces them for the rest of this process, whether or not the bridge is installed."""
    modules: Any = sys.modules
    modules["habana_frameworks.torch.hpex.normalization"] = SimpleNamespace(
        FusedRMSNorm=SimpleNamespace(apply=_like_input)
    )
    modules["habana_frameworks.torch.hpex.kernels"] = SimpleNamespace(
        FusedSDPA=SimpleNamespace(apply=_attention),
        RotaryPosEmbeddingMode=SimpleNamespace(BLOCKWISE=0, PAIRWISE=1),
        apply_rotary_pos_emb=_like_input,
    )
    forms = ("fused_weights", "bias_fused_weights", "bias_mxfp4_fused_weights")
    fp8_forms = ("fp8_fused_weights", "fp8_fused_weights_dynamic", "fp8_fused_weights_blockwise")
    torch.ops.hpu = SimpleNamespace(  # type: ignore[attr-defined]
        mixture_of_experts=SimpleNamespace(**dict.fromkeys((*forms, *fp8_forms), _experts)),
        sdpa_recomp_fwd=_op(_attention_with_sums),
        l2_norm=_op(_like_input),
        cast_to_fp8_v2=_op(_cast),
        fp8_gemm_v2=_op(_product),
        convert_from_uint4=_op(_widen),
    )


def _op(kernel: Callable[..., object]) -> object:
    """Makes an op as `torch.ops` has them, whose schema says what this release of the bridge offers."""
    op: Any = partial(kernel)
    op.default = op
    op._schema = SimpleNamespace(arguments=list(inspect.signature(kernel).parameters.values()))
    return op


def _like_input(x: Tensor, *others: object, **named_others: object) -> Tensor:
    return x.new_empty(x.shape)


def _attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, *others: object) -> Tensor:
    if mask is not None:
        query.new_empty(*query.shape[:-1], keys.shape[-2], dtype=torch.float32)  # its workspace, freed at once
    return query.new_empty(*query.shape[:-1], values.shape[-1])


def _attention_with_sums(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    is_causal: bool,
    requires_backward: bool,
    softmax_mode: str,
    valid_seq_len: None,
    seq_padding_type: str,
) -> tuple[Tensor, Tensor, Tensor, None]:
    peaks = query.new_empty(*query.shape[:-1], 1)
    return _attention(query, keys, values, mask), peaks, torch.empty_like(peaks, dtype=torch.float32), None


def _experts(x: Tensor, ids: Tensor, weights: Tensor, *others: object, **named_others: object) -> Tensor:
    return weights.new_empty(x.shape)


def _cast(x: Tensor, scale: Tensor, stochastic: bool, with_peak: bool, dtype: torch.dtype) -> tuple[Tensor, None]:
    return x.new_empty(x.shape, dtype=dtype), None


def _product(
    x: Tensor, _: bool, weight: Tensor, transposed: bool, addend: None, dtype: torch.dtype, *others: object
) -> Tensor:
    return x.new_empty(len(x), weight.shape[0 if transposed else 1], dtype=dtype)


def _widen(
    codes: Tensor, scales: Tensor, zeros: Tensor, dtype: torch.dtype, group_index: Tensor | None = None
) -> Tensor:
    return codes.new_empty(len(codes), 8 * codes.shape[1], dtype=dtype)
