"""The arithmetic of sampling, on float32 [rows, vocabulary] with one value of each option per row."""

import torch
from torch import Tensor


def batched_count_greater_than(x: Tensor, values: Tensor) -> Tensor:
    """How many entries of each row are at least its value [rows, 1]: that value's rank. The name is vLLM's."""
    return torch.ge(x, values).sum(dim=-1)


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> Tensor:
    """Keep the tokens whose bit is set in `bitmask`, which packs 32 to an int32."""
    bits = (bitmask[..., None] >> torch.arange(32, dtype=torch.int32, device=logits.device)) & 1
    return torch.where(bits.flatten(1)[:, : logits.shape[1]] == 1, logits, -torch.inf)


def apply_penalties(logits: Tensor, history: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor) -> Tensor:
    """`history` holds each token's count in the output, plus a half if it is in the prompt."""
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    counts = history.floor()
    return torch.where(history > 0, damped, logits) - frequency * counts - presence * counts.clamp(max=1)


def candidates(logits: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Which tokens survive min-p, top-k and top-p, in that order. The best one always does.

    As in vLLM, top-k keeps all ties at its edge and top-p cuts through them. The stable sort drops the lowest ids, so
    that a seeded request does not depend on the batch's shape.
    """
    ranked, order = logits.sort(dim=-1, stable=True)  # ascending
    vocabulary = logits.shape[1]
    floor = torch.maximum(ranked[:, -1:] + min_p.log(), ranked.gather(1, vocabulary - top_k.long()))
    keep = ranked >= floor
    tail = torch.where(keep, ranked, -torch.inf).softmax(-1).cumsum(-1)
    keep = keep & ((tail > 1 - top_p) | (top_p >= 1))
    keep = keep | (torch.arange(vocabulary, device=logits.device) == vocabulary - 1)
    return torch.zeros_like(logits).scatter(1, order, keep.float()) > 0


def gumbel_noise(keys: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """Noise that depends only on a row's key (int32 [rows, 2]), its position and the token id."""
    step = _scramble(_scramble(positions.int()[:, None]) ^ keys)
    tokens = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _scramble(_scramble(tokens + step[:, :1]) ^ step[:, 1:]) & 0x7FFFFFFF
    # Floats are densest near 0, so that end is mapped to the rare large noise that lets unlikely tokens win.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _scramble(x: Tensor) -> Tensor:
    """A bijection of int32 in which each input bit flips about half the output bits. Products wrap around."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)
