"""Keeps a replica's tokens whole on each of its ranks.

With tensor, data and expert parallel together, both versions would have the models split them for their own exchange.
"""

from vllm.config import ParallelConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.config:ParallelConfig.use_sequence_parallel_moe")
def use_sequence_parallel_moe(original: Original, config: ParallelConfig) -> bool:
    return False
