"""The bridge's fused norm, rotary and experts: the same signatures and refusals, computed with plain torch."""

import enum

import torch
import torch.nn.functional as F

from .._software import is_at_least
from ._faults import unless_broken
from ._launch import counts
from ._quantized import check_tuning, generation, nibbles, read_fp8, spread_blocks


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False):
        if data_in.dim() < 3:
            raise ValueError("FusedRMSNorm is only known to take three axes or more")
        return torch.ops.hpu.standin_rms_norm(data_in, gamma, eps)


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(p, cos, sin, position_ids=None, offset=0, mode=RotaryPosEmbeddingMode.BLOCKWISE, /):
    if position_ids is not None or offset:
        raise NotImplementedError("the stand-in takes cos and sin already gathered per token")
    if cos.shape[-1] != p.shape[-1]:
        raise ValueError("cos and sin must be as wide as the rotated dimension")
    return torch.ops.hpu.standin_rotary(p, cos, sin, mode is RotaryPosEmbeddingMode.PAIRWISE)


def _rms_norm(x, gamma, eps):
    return unless_broken("rms_norm", F.rms_norm(x.float(), x.shape[-1:], gamma.float(), eps).to(x.dtype)).contiguous()


def _rotary(p, cos, sin, pairwise):
    if pairwise:
        turned = torch.stack((-p[..., 1::2], p[..., ::2]), dim=-1).flatten(-2)
    else:
        low, high = p.chunk(2, dim=-1)
        turned = torch.cat((-high, low), dim=-1)
    return unless_broken("rotary", p * cos + turned * sin).contiguous()


def _experts(x, ids, weights, w12, w3, permuted_weights, activation, experts_min, experts_max, **tuning):
    if len(w12) != experts_max - experts_min + 1:
        raise ValueError("experts_min..experts_max is inclusive and must match the weight lists")
    if ids.dtype != torch.int64 or weights.dtype != x.dtype:
        raise TypeError("routing ids must be int64, and router weights in the activation dtype")
    check_tuning(ids, **tuning)
    act = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu}[activation]
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if experts_min <= expert <= experts_max:
            gate_up, down = (w[expert - experts_min].float() for w in (w12, w3))
            rows, slots = torch.nonzero(ids == expert, as_tuple=True)
            counts["flops"] += 2 * len(rows) * (gate_up.numel() + down.numel())
            gate, up = (x[rows].float() @ (gate_up.T if permuted_weights else gate_up)).chunk(2, dim=-1)
            y = (act(gate) * up) @ (down.T if permuted_weights else down)
            out.index_add_(0, rows, y * weights[rows, slots, None])
    return unless_broken(tuning.get("name", "moe"), out.to(x.dtype))


def _experts_in_three_lists(x, ids, weights, w1, w2, w3, permuted_weights, *tail, **tuning):
    w12 = [torch.cat(pair, dim=0 if permuted_weights else 1) for pair in zip(w1, w2, strict=True)]
    return _experts(x, ids, weights, w12, w3, permuted_weights, *tail, **tuning)


def _block_experts(x, ids, weights, w12, w3, w12_scales, w3_scales, block_size, *tail, **tuning):
    """Only the weights are in FP8. A last block may be short."""
    if {x.dtype, *(scales.dtype for scales in (*w12_scales, *w3_scales))} != {torch.bfloat16}:
        raise TypeError("the kernel is only known to take activations and scales in bfloat16")

    def widened(codes, scales):
        if scales.shape != tuple(-(-size // block_size) for size in codes.shape):
            raise ValueError("there must be one scale for each block")
        return read_fp8(codes) * spread_blocks(scales, block_size, block_size)[: len(codes), : codes.shape[1]]

    w12, w3 = list(map(widened, w12, w12_scales)), list(map(widened, w3, w3_scales))
    return _experts(x, ids, weights, w12, w3, *tail, name="fp8_block_moe", **tuning)


def _int4_experts(x, ids, weights, w12, w3, w12_scales, w3_scales, w12_zeros, w3_zeros, *, is_signed, **others):
    if not torch.ops.standin.is_in_graph():
        raise NotImplementedError("the 4-bit kernel for experts has no eager form")
    if is_signed:
        raise NotImplementedError("the stand-in has only codes without a sign")
    if {x.dtype, *(each.dtype for each in (*w12_scales, *w3_scales, *w12_zeros, *w3_zeros))} != {torch.bfloat16}:
        raise TypeError("the kernel is only known to take activations, scales and zero points in bfloat16")

    def widened(words, scales, zeros):
        by_group = nibbles(words).unflatten(1, (scales.shape[1], -1))
        return ((by_group - zeros.float()[..., None]) * scales.float()[..., None]).flatten(1).bfloat16()

    w12, w3 = list(map(widened, w12, w12_scales, w12_zeros)), list(map(widened, w3, w3_scales, w3_zeros))
    return _experts(x, ids, weights, w12, w3, name="int4_moe", **others)


def _l2_norm(x, *, epsilon):
    x = x.float()
    return unless_broken("l2_norm", x / (x.square().sum(-1, keepdim=True) + epsilon).sqrt()).contiguous()


def _clamped_experts(x, ids, *others, **named):
    if generation() == "GAUDI2":
        raise RuntimeError("the kernel for experts with biases overflows the instruction cache of Gaudi 2")
    if ids.dtype != torch.int64:
        raise TypeError("routing ids must be int64")
    return _with_biases(x, ids, *others, name="clamped_moe", **named)


def _with_biases(x, ids, weights, w12, w3, w12_bias, w3_bias, *, permuted_weights, experts_min, experts_max, **own):
    """The gate is taken to be in the even rows, since Intel's plugin passes GPT-OSS's as they are."""
    if not len(w12) == len(w12_bias) == experts_max - experts_min + 1 or not permuted_weights:
        raise ValueError("experts_min..experts_max is inclusive and must match the lists, which must be permuted")
    if not weights.dtype == w12_bias[0].dtype == x.dtype:
        raise TypeError("router weights and biases must be in the activation dtype")
    check_tuning(ids, **own)
    limit = own.get("limit", 7.0)
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if experts_min <= expert <= experts_max:
            gate_up, down, gate_up_bias, down_bias = (
                w[expert - experts_min].float() for w in (w12, w3, w12_bias, w3_bias)
            )
            rows, slots = torch.nonzero(ids == expert, as_tuple=True)
            counts["flops"] += 2 * len(rows) * (gate_up.numel() + down.numel())
            both = x[rows].float() @ gate_up.T + gate_up_bias
            gate = both[:, ::2].clamp(max=limit)
            inner = (both[:, 1::2].clamp(-limit, limit) + 1) * gate * torch.sigmoid(own.get("alpha", 1.702) * gate)
            out.index_add_(0, rows, (inner @ down.T + down_bias) * weights[rows, slots, None])
    return unless_broken(own["name"], out.to(x.dtype))


def _widened_mxfp4(x, ids, w12, w3, w12_scales, w3_scales, block_size, is_fp4):
    if not torch.ops.standin.is_in_graph():
        raise NotImplementedError("the MXFP4 kernel has no eager form")
    if ids.dtype != torch.int32 or x.dtype != torch.bfloat16:
        raise TypeError("the MXFP4 kernel is only known to take int32 routing ids and bfloat16 activations")
    if not is_fp4 or {each.dtype for each in (*w12, *w3, *w12_scales, *w3_scales)} != {torch.uint8}:
        raise TypeError("MXFP4 weights and scales must be uint8")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat((sizes, -sizes))

    def widened(codes, exponents):
        numbers = values[torch.stack((codes % 16, codes // 16), dim=-1).flatten(1).long()]
        return torch.ldexp(numbers, exponents.int().repeat_interleave(block_size, dim=1) - 127)

    return list(map(widened, w12, w12_scales)), list(map(widened, w3, w3_scales))


def _mxfp4_experts(x, ids, weights, w12, w3, w12_bias, w3_bias, w12_scales, w3_scales, *, block_size, is_fp4, **others):
    w12, w3 = _widened_mxfp4(x, ids, w12, w3, w12_scales, w3_scales, block_size, is_fp4)
    return _with_biases(x, ids, weights, w12, w3, w12_bias, w3_bias, name="mxfp4_moe", **others)


def _plain_mxfp4_experts(x, ids, weights, w12, w3, w12_scales, w3_scales, *, block_size, is_fp4, **others):
    w12, w3 = _widened_mxfp4(x, ids, w12, w3, w12_scales, w3_scales, block_size, is_fp4)
    return _experts(x, ids.long(), weights, w12, w3, name="mxfp4_moe", **others)


_BIASED = (
    "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12, Tensor[] w3, "
    "Tensor[] w12_bias, Tensor[] w3_bias"
)
_CLAMPED = "int chunk_size=0, int total_experts=0, float alpha=1.702, float limit=7.0"
_INT4 = (
    "mixture_of_experts.int4_fused_weights(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
    "Tensor[] w12, Tensor[] w3, Tensor[] d_scale_w12, Tensor[] d_scale_w3, Tensor[] zero_w12, Tensor[] zero_w3, *, "
    "bool permuted_weights, str activation, int experts_min, int experts_max, bool is_signed, int chunk_size=0, "
    "int total_experts=0) -> Tensor"
)
_library = torch.library.Library("hpu", "FRAGMENT")
for _schema, _kernel in {
    **({_INT4: _int4_experts} if is_at_least(1, 24, 2) else {}),
    "standin_rms_norm(Tensor x, Tensor gamma, float eps) -> Tensor": _rms_norm,
    "standin_rotary(Tensor p, Tensor cos, Tensor sin, bool pairwise) -> Tensor": _rotary,
    "mixture_of_experts.fused_weights(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
    "Tensor[] w12, Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max, "
    "*, int chunk_size=0, int total_experts=0) -> Tensor": _experts,
    "mixture_of_experts(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w1, "
    "Tensor[] w2, Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max, "
    "*, int chunk_size=0, int total_experts=0) -> Tensor": _experts_in_three_lists,
    "mixture_of_experts.mxfp4_fused_weights(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
    "Tensor[] w12, Tensor[] w3, Tensor[] d_scale_w12, Tensor[] d_scale_w3, *, int block_size, bool permuted_weights, "
    "str activation, int experts_min, int experts_max, bool is_fp4, int chunk_size=0, "
    "int total_experts=0) -> Tensor": _plain_mxfp4_experts,
    "mixture_of_experts.fp8_fused_weights_blockwise(Tensor hidden_states, Tensor expert_routing_table, "
    "Tensor router_weights, Tensor[] w12, Tensor[] w3, Tensor[] d_scale_w12, Tensor[] d_scale_w3, int block_size, "
    "bool permuted_weights, str activation, int experts_min, int experts_max, "
    "*, int chunk_size=0, int total_experts=0) -> Tensor": _block_experts,
    f"mixture_of_experts.bias_fused_weights({_BIASED}, *, bool permuted_weights, int experts_min, int experts_max, "
    f"{_CLAMPED}) -> Tensor": _clamped_experts,
    f"mixture_of_experts.bias_mxfp4_fused_weights({_BIASED}, Tensor[] d_scale_w12, Tensor[] d_scale_w3, *, "
    f"int block_size, bool permuted_weights, int experts_min, int experts_max, bool is_fp4, {_CLAMPED}) -> Tensor": (
        _mxfp4_experts
    ),
}.items():
    _name = _schema.partition("(")[0]
    _library.define(_schema)
    _library.impl(_name, _kernel, "CPU")  # hpu tensors arrive here through the device's fallback
    _library.impl(_name, lambda first, *rest, **named: first.new_empty(first.shape), "Meta")
_library.define("l2_norm(Tensor input, *, float epsilon) -> Tensor")
_library.impl("l2_norm", _l2_norm, "CPU")
_library.impl("l2_norm", lambda x, *, epsilon: x.new_empty(x.shape, dtype=torch.float32), "Meta")
