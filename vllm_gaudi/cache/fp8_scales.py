"""Defines the scales of one layer's FP8 cache.

They stay outside attention: the queries take over the keys' scale, and the result the values'. So the graphs that read
the cache need none.
"""

from dataclasses import dataclass

from torch import Tensor

from vllm_gaudi.ops.fp8 import FP8_MAX


@dataclass(frozen=True)
class Fp8Scales:
    keys: Tensor  # [kv_heads, 1], float32: what a stored number is multiplied by
    values: Tensor
    limit: float

    @classmethod
    def for_device(cls, keys: Tensor, values: Tensor, limit: float, device: str) -> "Fp8Scales":
        """Converts a checkpoint's scales, each [kv_heads], which suit numbers up to 448."""
        stretch = FP8_MAX / limit
        return cls((keys[:, None] * stretch).to(device), (values[:, None] * stretch).to(device), limit)

    def for_queries(self, query: Tensor) -> Tensor:
        return _by_key_head(query, self.keys)

    def for_results(self, output: Tensor) -> Tensor:
        return _by_key_head(output, self.values)


def _by_key_head(x: Tensor, scales: Tensor) -> Tensor:
    """Multiplies [tokens, heads, head_size] by the scale of each head's key head."""
    return (x.unflatten(1, (scales.shape[0], -1)) * scales[..., None]).flatten(1, 2).to(x.dtype)
