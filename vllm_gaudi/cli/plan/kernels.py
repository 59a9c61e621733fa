"""Stands in for the bridge's fused kernels in a plan.

Each makes room for its result and any known workspace, and tells a recorder what it costs.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, prod
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_gaudi.cli.plan.speed.rates import MXFP4_LANES, UNTUNED_EXPERTS
from vllm_gaudi.cli.plan.speed.recorder import Op, Product, Recorder, bytes_of, product_of
from vllm_gaudi.step.context import current_step

_SCORE_LANES = 7  # a guess at what FusedSDPA's softmax spends on each score
_WIDENING_LANES = 3
_EXPERT_FORMS = {  # with the vector operations for each weight that is used
    "fused_weights": 0,
    "bias_fused_weights": 0,
    "bias_mxfp4_fused_weights": MXFP4_LANES,
    "mxfp4_fused_weights": MXFP4_LANES,
    "int4_fused_weights": _WIDENING_LANES,
    "fp8_fused_weights": 0,
    "fp8_fused_weights_dynamic": 0,
    "fp8_fused_weights_blockwise": _WIDENING_LANES,
}


def replace_the_bridges_kernels() -> None:
    """Replaces them for the rest of this process, whether or not the bridge is installed."""
    modules: Any = sys.modules
    modules["habana_frameworks.torch.hpex.normalization"] = SimpleNamespace(
        FusedRMSNorm=SimpleNamespace(apply=partial(_like_input, "rms_norm"))
    )
    modules["habana_frameworks.torch.hpex.kernels"] = SimpleNamespace(
        FusedSDPA=SimpleNamespace(apply=_attention),
        RotaryPosEmbeddingMode=SimpleNamespace(BLOCKWISE=0, PAIRWISE=1),
        apply_rotary_pos_emb=partial(_like_input, "rotary"),
    )
    forms = {name: _op(partial(_experts, lanes)) for name, lanes in _EXPERT_FORMS.items()}
    forms["default"] = _op(_experts_in_three_lists)
    torch.ops.hpu = SimpleNamespace(  # type: ignore[attr-defined]
        mixture_of_experts=SimpleNamespace(**forms),
        sdpa_recomp_fwd=_op(_attention_with_sums),
        l2_norm=_op(partial(_like_input, "rms_norm")),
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


def _made_by(op: Op, inputs: Sequence[Tensor], result: Tensor, sizes: Sequence[int] = ()) -> Tensor:
    if Recorder.active:
        Recorder.active.add(op, inputs, [result], sizes)
    return result


def _made_by_vector_op(name: str, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    if Recorder.active:
        Recorder.active.add_vector_op(name, inputs, [result])
    return result


def _like_input(name: str, x: Tensor, *others: object, **named_others: object) -> Tensor:
    return _made_by_vector_op(name, [x], x.new_empty(x.shape))


def _attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, *others: object) -> Tensor:
    *key_heads, key_count, head_size = keys.shape
    if mask is not None:
        query.new_empty(*query.shape[:-1], key_count, dtype=torch.float32)  # its workspace, freed at once
    queries = prod(query.shape[:-1])
    rows = queries // prod(key_heads)
    scores = Product(prod(key_heads), rows, head_size, key_count, query.dtype)
    sums = Product(prod(key_heads), rows, key_count, values.shape[-1], query.dtype)
    op = Op("sdpa", lanes=queries * key_count * _SCORE_LANES, products=[scores, sums])
    inputs = [query, keys, values] if mask is None else [query, keys, values, mask]
    return _made_by(op, inputs, query.new_empty(*query.shape[:-1], values.shape[-1]))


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


def _experts(
    lanes_per_weight: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    *others: object,
    chunk_size: int = 0,
    total_experts: int = 0,
    up: Sequence[Tensor] = (),  # if they are not among `gate_up`
    **named_others: object,
) -> Tensor:
    """Tokens are taken to choose evenly among all experts. Only those that are chosen are read."""
    step = current_step()
    top_k = ids.shape[1]
    tokens = len(ids) * (step.real_tokens or step.shape.tokens) / step.shape.tokens
    total = max(get_current_vllm_config().model_config.get_num_experts(), len(down), top_k)
    used = max(1, round(len(down) * (1 - (1 - top_k / total) ** tokens)))
    rows = ceil(tokens * top_k * len(down) / total / used)
    hidden = x.shape[1]
    inner = len(up[0]) if up else len(gate_up[0]) // 2
    op = Op(
        "experts",
        lanes=used * 3 * hidden * inner * lanes_per_weight,
        products=[Product(used, rows, hidden, 2 * inner, x.dtype), Product(used, rows, inner, hidden, x.dtype)],
        held_experts=len(down),
        slowdown=1.0 if chunk_size else UNTUNED_EXPERTS,
    )
    matrices = [*gate_up, *up, *down]
    sizes = [bytes_of(matrix) * (place % len(down) < used) for place, matrix in enumerate(matrices)]
    return _made_by(op, [x, *matrices], weights.new_empty(x.shape), [bytes_of(x), *sizes])


def _experts_in_three_lists(
    x: Tensor, ids: Tensor, weights: Tensor, gate: Sequence[Tensor], up: Sequence[Tensor], *others: Any, **named: Any
) -> Tensor:
    return _experts(0, x, ids, weights, gate, *others, up=up, **named)


def _cast(x: Tensor, scale: Tensor, stochastic: bool, with_peak: bool, dtype: torch.dtype) -> tuple[Tensor, None]:
    return _made_by_vector_op("cast", [x, scale], x.new_empty(x.shape, dtype=dtype)), None


def _product(
    x: Tensor, _: bool, weight: Tensor, transposed: bool, addend: None, dtype: torch.dtype, *others: object
) -> Tensor:
    result = x.new_empty(*x.shape[:-1], weight.shape[-2 if transposed else -1], dtype=dtype)
    return _made_by(Op("fp8_gemm", products=[product_of(x, weight, result)]), [x, weight], result)


def _widen(
    codes: Tensor, scales: Tensor, zeros: Tensor, dtype: torch.dtype, group_index: Tensor | None = None
) -> Tensor:
    result = codes.new_empty(len(codes), 8 * codes.shape[1], dtype=dtype)
    return _made_by(Op("widen", lanes=result.numel() * _WIDENING_LANES), [codes, scales, zeros], result)
