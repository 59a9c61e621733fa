"""Defines the two ways to attend to a latent, from which each head's key and value follow by a matrix.

*Expanding* makes those keys and values. *Absorbing* applies the first matrix to the query instead, and the second to
the result, which leaves attention to one shared head whose key is also its value. That spares the work for each key,
and takes about three times the work for each pair of a query and a key. So it suits few queries.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops.bounds import bounded


class Expansion(NamedTuple):
    """A cached vector is the latent, and then a rotary key that all heads share."""

    to_keys: Tensor  # [heads, key size without the rotary part, latent]
    to_values: Tensor  # [heads, value size, latent]

    def passing_through(self, channels: int) -> "Expansion":
        """Gives matrices for a latent with further channels at its end, which join those of each key and value."""

        def widened(matrices: Tensor) -> Tensor:
            heads, _, latent_size = matrices.shape
            copying = F.pad(torch.eye(channels, dtype=matrices.dtype, device="cpu"), (latent_size, 0))
            return torch.cat((F.pad(matrices, (0, channels)), copying.to(matrices.device).expand(heads, -1, -1)), dim=1)

        return Expansion(widened(self.to_keys), widened(self.to_values))

    def absorb(self, query: Tensor) -> Tensor:
        """Takes [tokens, heads, key size], and gives queries as wide as a cached vector."""
        plain_size = self.to_keys.shape[1]
        return torch.cat((_by_head(query[..., :plain_size], self.to_keys), query[..., plain_size:]), dim=-1)

    def project(self, attended: Tensor) -> Tensor:
        """Takes the results of absorbed queries, and gives [tokens, heads, value size]."""
        latents = attended[..., : self.to_values.shape[2]]
        return _by_head(latents.to(self.to_values.dtype), self.to_values.mT)

    def expand(self, cached: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [tokens, 1, size], and gives keys and values with an axis of heads."""
        heads, _, latent_size = self.to_keys.shape
        latents = cached[:, 0, :latent_size]
        plain_keys, values = (
            bounded(F.linear(latents, matrices.flatten(0, 1))).unflatten(1, matrices.shape[:2])
            for matrices in (self.to_keys, self.to_values)
        )
        return torch.cat((plain_keys, cached[..., latent_size:].expand(-1, heads, -1)), dim=-1), values


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
