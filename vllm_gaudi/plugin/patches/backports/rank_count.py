"""Counts logprob ranks without compiling. vLLM compiles that for dynamic shapes, which Gaudi's compiler rejects."""

from torch import Tensor

from vllm_gaudi.ops.sampling import batched_count_greater_than
from vllm_gaudi.plugin.patches.patch import Original, patch


def _count(original: Original, x: Tensor, values: Tensor) -> Tensor:
    return batched_count_greater_than(x, values)


in_its_module = patch("vllm.v1.sample.ops.logprobs:batched_count_greater_than")(_count)
in_the_sampler = patch("vllm.v1.sample.sampler:batched_count_greater_than")(_count)
