"""FusedSDPA, and the op under it, whose maxima and sums let a caller merge slices of keys."""

import torch
import torch.nn.functional as F

from ._faults import unless_broken
from ._launch import counts

_MASK_LIMIT = 1 << 29  # elements; a mask of that many has given garbage on a card
_FAST_SUM_FACTOR = 128
_SCORES_AT_ONCE = 1 << 22


def _check_softmax_mode(softmax_mode, dtype):
    if softmax_mode not in ("none", "fast", "fp32"):
        raise ValueError(f"the softmax mode must be None, fast or fp32, not {softmax_mode!r}")
    if softmax_mode == "fp32" and dtype != torch.bfloat16:
        raise ValueError("the softmax mode fp32 is only for bfloat16 inputs")


def _count_flops(q, k, v, is_causal):
    counts["flops"] += 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1]) // (2 if is_causal else 1)


def _book_mask(q, k, mask):
    """A call with a mask keeps a float32 score for each head, query and key."""
    if mask is None:
        return
    if mask.numel() >= _MASK_LIMIT:
        raise ValueError(f"a mask of {mask.numel()} elements gives garbage; it must have fewer than 2^29")
    torch.ops.standin.hold_workspace(4 * q.shape[:-1].numel() * k.shape[-2])


def _score_dtype(dtype, softmax_mode):
    """Only the mode fp32 keeps the scores of bfloat16 inputs from being rounded."""
    return torch.bfloat16 if dtype == torch.bfloat16 and softmax_mode != "fp32" else torch.float32


class FusedSDPA:
    @staticmethod
    def apply(
        q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, softmax_mode="None", recompute_mode=None, /
    ):
        _check_softmax_mode(softmax_mode.lower(), q.dtype)
        if is_causal and attn_mask is not None:
            raise ValueError("FusedSDPA takes is_causal or a mask, not both")
        if attn_mask is not None and (attn_mask.dim() != 4 or attn_mask.dtype != q.dtype):
            raise ValueError("the mask must be additive, in the dtype of q, with four axes")
        return torch.ops.hpu.standin_sdpa(q, k, v, attn_mask, is_causal, scale, softmax_mode.lower())


def _sdpa(q, k, v, mask, is_causal, scale, softmax_mode):
    _book_mask(q, k, mask)
    _count_flops(q, k, v, is_causal)
    if _score_dtype(q.dtype, softmax_mode) == torch.bfloat16:
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return _attend(q, k, v, mask, scale, is_causal, softmax_mode)[0]
    mask = None if mask is None else mask.float()
    out = F.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), mask, 0.0, is_causal, scale=scale, enable_gqa=True
    )
    return unless_broken("sdpa", out.to(q.dtype)).contiguous()


def _is_cut_from_more_keys(tensor):
    """Whether its memory has room for another key before the next head begins, or before it ends."""
    step = tensor.stride(-2)
    outer_steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    whole = tensor.untyped_storage().nbytes() // tensor.element_size()
    room = min([stride for stride in outer_steps if stride > step] + [whole])
    return tensor.shape[-2] > 1 and room >= step * (tensor.shape[-2] + 1)


def _broadcasts(shape, onto):
    return len(shape) == len(onto) and all(size in (1, full) for size, full in zip(shape, onto, strict=True))


def _check_inputs(q, k, v, mask):
    if q.dim() not in (4, 5):
        raise ValueError("q must have four or five axes")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError("q, k and v must have one dtype")
    if k.shape[:-1] != v.shape[:-1] or not _broadcasts(k.shape[:-2], q.shape[:-2]):
        raise ValueError("the op does not group heads: pass q as [B, Hkv, group, Tq, D], k and v as [B, Hkv, 1, Tk, D]")
    if _is_cut_from_more_keys(k) or _is_cut_from_more_keys(v):
        raise ValueError("k and v must be whole tensors, not slices of longer ones")
    if mask is None:
        return
    if mask.dtype != q.dtype:
        raise TypeError("the mask must be additive, in the dtype of q")
    if mask.shape[-1] != k.shape[-2] or not _broadcasts(mask.shape[:-1], q.shape[:-1]):
        raise ValueError("the mask must have as many axes as q, and a column for each key")


def _check_causal(q, k, mask, requires_backward):
    if mask is not None:
        raise ValueError("the op takes is_causal or a mask, not both")
    if q.shape[-2] != k.shape[-2]:
        raise ValueError("is_causal needs as many queries as keys")
    if requires_backward:
        raise ValueError("with is_causal, the maxima and sums are inexact: pass a mask")


def _empty_results(q, k, v, mask, p, scale, is_causal, requires_backward, softmax_mode, *rest):
    """Output, each row's maximum, the inverse of each row's sum, and a seed."""
    rows = q.shape[:-1]
    fast = softmax_mode == "fast" and q.dtype == torch.bfloat16
    return (
        q.new_empty((*rows, v.shape[-1])),
        q.new_empty((*rows, 1), dtype=torch.float32 if softmax_mode == "fp32" else q.dtype),
        q.new_empty((*rows, 1), dtype=torch.bfloat16 if fast else torch.float32),
        q.new_empty(1, dtype=torch.int32),
    )


def _scores(q, keys, mask, scale, is_causal, softmax_mode, start, stop):
    """Of the queries from `start` to `stop`."""
    scores = (q[..., start:stop, :].float() * scale) @ keys.mT
    scores = scores.to(_score_dtype(q.dtype, softmax_mode)).float()
    if mask is not None:
        scores += mask if mask.shape[-2] == 1 else mask[..., start:stop, :]
    if is_causal:
        scores.masked_fill_(torch.arange(keys.shape[-2]) > torch.arange(start, stop)[:, None], -torch.inf)
    return scores


def _sdpa_with_sums(
    q,
    k,
    v,
    mask,
    p,
    scale,
    is_causal,
    requires_backward,
    softmax_mode,
    valid_seq_len,
    seq_padding_type,
):
    if p or valid_seq_len is not None:
        raise NotImplementedError("the stand-in has neither dropout nor valid_seq_len")
    if softmax_mode != "None":  # only FusedSDPA lowers the case, and the op takes any other spelling for the default
        _check_softmax_mode(softmax_mode, q.dtype)
    _check_inputs(q, k, v, mask)
    if is_causal:
        _check_causal(q, k, mask, requires_backward)
    _book_mask(q, k, mask)
    _count_flops(q, k, v, is_causal)
    out, maxima, inverse_sums, seed = _attend(q, k, v, mask, scale, is_causal, softmax_mode)
    if not requires_backward:
        maxima.fill_(torch.nan)
        inverse_sums.fill_(torch.nan)
    return out, maxima, inverse_sums, seed


def _attend(q, k, v, mask, scale, is_causal, softmax_mode):
    out, maxima, inverse_sums, seed = _empty_results(q, k, v, mask, 0.0, scale, is_causal, True, softmax_mode)
    factor = _FAST_SUM_FACTOR if inverse_sums.dtype == torch.bfloat16 else 1
    keys = k.float()
    values = v.float()
    length = q.shape[-2]
    at_once = max(1, _SCORES_AT_ONCE // (q.shape[:-2].numel() * k.shape[-2]))
    for start in range(0, length, at_once):
        stop = min(start + at_once, length)
        scores = _scores(q, keys, mask, scale, is_causal, softmax_mode, start, stop)
        exact_maxima = scores.amax(-1, keepdim=True)
        weights = scores.sub_(exact_maxima).exp_()
        sums = weights.sum(-1, keepdim=True)
        out[..., start:stop, :] = weights @ values / sums
        # The sums are relative to the maxima as they are returned, which may be rounded.
        rounded_maxima = exact_maxima.to(maxima.dtype)
        maxima[..., start:stop, :] = rounded_maxima
        inverse_sums[..., start:stop, :] = (rounded_maxima - exact_maxima).exp() / (sums * factor)
    return unless_broken("sdpa", out), maxima, inverse_sums, seed.zero_()


_library = torch.library.Library("hpu", "FRAGMENT")
_library.define(
    "standin_sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, str softmax_mode) -> Tensor"
)
_library.impl("standin_sdpa", _sdpa, "CPU")  # hpu tensors arrive here through the device's fallback
_library.impl("standin_sdpa", lambda q, *rest: q.new_empty(q.shape), "Meta")
_library.define(
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal, "
    "bool requires_backward, str softmax_mode, Tensor? valid_seq_len, str seq_padding_type) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("sdpa_recomp_fwd", _sdpa_with_sums, "CPU")
_library.impl("sdpa_recomp_fwd", _empty_results, "Meta")
