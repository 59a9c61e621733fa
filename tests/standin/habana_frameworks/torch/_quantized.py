"""The bridge's FP8 and 4-bit kernels: the same signatures and refusals, computed with plain torch."""

import os

import torch
import torch.nn.functional as F

from .._software import has_new_rules
from ._faults import unless_broken
from ._launch import counts

FP8 = torch.float8_e4m3fn
_WIDE = (torch.float32, torch.bfloat16)


def generation():
    return os.environ.get("STANDIN_GENERATION", "GAUDI3")


def _largest():
    return 240.0 if generation() == "GAUDI2" else 448.0


def read_fp8(codes):
    """Gaudi 2 takes what lies above 240 for inf or NaN."""
    if codes.dtype != FP8:
        raise TypeError(f"expected float8_e4m3fn, not {codes.dtype}")
    wide = codes.float()
    return wide.masked_fill(wide.abs() > _largest(), torch.nan)


def _round(x):
    return x.clamp(-_largest(), _largest()).to(FP8)


def _require_wide(dtype):
    if dtype not in _WIDE:
        raise TypeError(f"the kernel takes float32 or bfloat16, not {dtype}")


def _cast(x, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    _require_wide(x.dtype)
    if stochastic_rounding or is_amax or dtype != FP8 or scale_shape:
        raise NotImplementedError("the stand-in only rounds to the nearest e4m3")
    return _round(x.float() * (1 if scale is None else scale)), torch.empty(0, dtype=torch.float32)


def spread_blocks(scales, rows, columns):
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def _block_product(a, b, a_scale, b_scale):
    """Of the bridge's three kinds of blocks, the stand-in has 1 x N for A, with N x N for B."""
    if not has_new_rules():
        raise ValueError("this software takes no block scales")
    size = a.shape[1] // a_scale.shape[1]
    if (len(a_scale), a_scale.shape[1] * size) != a.shape or tuple(count * size for count in b_scale.shape) != b.shape:
        raise ValueError("block scales must divide A into blocks of 1 x N, and B into blocks of N x N")
    product = (a * spread_blocks(a_scale, 1, size)) @ (b * spread_blocks(b_scale, size, size))
    return unless_broken("fp8_block_gemm", product)


def _gemm(a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, bias=None, accumulate=False, shape=None):
    _require_wide(out_dtype)
    if trans_a or accumulate or shape:
        raise NotImplementedError("the stand-in's fp8_gemm_v2 has no trans_A, accumulate or B_scale_shape")
    if bias is not None and bias.dtype != out_dtype:
        raise TypeError("the bias must be in the output's dtype")
    if a.dim() > 2 and (a.shape[:-2] != b.shape[:-2] or a_scale is not None or b_scale is not None):
        raise NotImplementedError("with batch axes, the stand-in's fp8_gemm_v2 takes no scales and does not broadcast")
    a = read_fp8(a)
    b = read_fp8(b).mT if trans_b else read_fp8(b)
    counts["flops"] += 2 * a.numel() * b.shape[-1]
    if b_scale is not None and b_scale.dim() == 2 and b_scale.shape != (1, b.shape[1]):
        product = _block_product(a, b, a_scale, b_scale)
    else:
        product = a @ b
        for scale in (a_scale, b_scale):
            product = product if scale is None else product * scale
    return unless_broken("fp8_gemm", (product if bias is None else product + bias).to(out_dtype))


def check_tuning(ids, total_experts=0, **others):
    """No card is known to take a negative id, or one past the total that it was told."""
    if ids.min() < 0 or (total_experts and ids.max() >= total_experts):
        raise ValueError("each routing id must be that of some expert, here or elsewhere")


def nibbles(words):
    if words.dtype != torch.int32:
        raise TypeError(f"expected int32, not {words.dtype}")
    return torch.stack([words.long() % 2**32 // 16**place % 16 for place in range(8)], dim=-1).flatten(-2)


def _from_uint4(words, scale, zero_point, out_dtype, group_index=None, **tuning):
    _require_wide(out_dtype)
    if scale.dtype != out_dtype:
        raise TypeError("the scale must be in the output's dtype")
    if group_index is None:
        group_index = torch.arange(len(scale)).repeat_interleave(len(words) // len(scale))
    elif group_index.dtype != torch.int32:
        raise TypeError("group_index must be int32")
    zeros = 0 if zero_point is None else nibbles(zero_point)[group_index]
    return unless_broken("int4", ((nibbles(words) - zeros) * scale.float()[group_index]).to(out_dtype))


def _static_experts(x, ids, weights, w12, w3, x_scale, inner_scales, w12_scales, w3_scales, *tail, **tuning):
    permuted_weights, activation, experts_min, experts_max = tail
    check_tuning(ids, **tuning)
    if len(w12) != experts_max - experts_min + 1:
        raise ValueError("experts_min..experts_max is inclusive and must match the weight lists")
    if ids.dtype != torch.int64 or weights.dtype != torch.bfloat16:
        raise TypeError("routing ids must be int64, and router weights bfloat16")
    act = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu}[activation]
    x = read_fp8(x) * x_scale
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if experts_min <= expert <= experts_max:
            local = expert - experts_min
            gate_up, down = (read_fp8(w[local]).T if permuted_weights else read_fp8(w[local]) for w in (w12, w3))
            rows, slots = torch.nonzero(ids == expert, as_tuple=True)
            counts["flops"] += 2 * len(rows) * (gate_up.numel() + down.numel())
            gate, up = (x[rows] @ gate_up * w12_scales[local]).chunk(2, dim=-1)
            inner = act(gate) * up
            if inner_scales:
                scale = inner_scales[local]
            else:
                scale = inner.abs().amax(-1, keepdim=True).clamp(min=1e-30) / _largest()
            y = (read_fp8(_round(inner / scale)) * scale) @ down * w3_scales[local]
            out.index_add_(0, rows, y * weights[rows, slots, None])
    return unless_broken("fp8_moe", out.bfloat16())


def _dynamic_experts(x, ids, weights, w12, w3, x_scale, *rest, **tuning):
    return _static_experts(x, ids, weights, w12, w3, x_scale, None, *rest, **tuning)


def _cast_shape(x, *rest, **named):
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(0, dtype=torch.float32)


def _gemm_shape(a, trans_a, b, trans_b, d, out_dtype, *rest):
    return a.new_empty(*a.shape[:-1], b.shape[-2 if trans_b else -1], dtype=out_dtype)


def _uint4_shape(words, scale, zero_point, out_dtype, *rest, **named):
    return words.new_empty(*words.shape[:-1], 8 * words.shape[-1], dtype=out_dtype)


def _experts_shape(x, *rest, **named):
    return x.new_empty(x.shape, dtype=torch.bfloat16)


_EXPERTS_HEAD = (
    "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3, "
    "Tensor d_scale_hidden_states"
)
_EXPERTS_TAIL = (
    "Tensor[] d_scale_w12, Tensor[] d_scale_w3, bool permuted_weights, str activation, int experts_min, "
    "int experts_max, *, int chunk_size=0, int total_experts=0"
)
_library = torch.library.Library("hpu", "FRAGMENT")
for _schema, (_kernel, _shape) in {
    "cast_to_fp8_v2(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, bool is_amax=False, "
    "ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)": (_cast, _cast_shape),
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, bool accumulate=False, "
    "int[]? B_scale_shape=None) -> Tensor": (_gemm, _gemm_shape),
    "convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype, "
    "Tensor? group_index=None, *, bool disable_fp8_clipping=False) -> Tensor": (_from_uint4, _uint4_shape),
    f"mixture_of_experts.fp8_fused_weights({_EXPERTS_HEAD}, Tensor[] d_scale_intermediate_hidden_states, "
    f"{_EXPERTS_TAIL}) -> Tensor": (_static_experts, _experts_shape),
    f"mixture_of_experts.fp8_fused_weights_dynamic({_EXPERTS_HEAD}, {_EXPERTS_TAIL}) -> Tensor": (
        _dynamic_experts,
        _experts_shape,
    ),
}.items():
    _name = _schema.partition("(")[0]
    _library.define(_schema)
    _library.impl(_name, _kernel, "CPU")
    _library.impl(_name, _shape, "Meta")
