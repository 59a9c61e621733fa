"""Makes this process one rank among others that do not exist."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state


@contextlib.contextmanager
def as_rank(rank: int, parallel: ParallelConfig) -> Iterator[None]:
    """Builds vLLM's own groups, on torch's backend that sends nothing."""
    new_group = torch.distributed.new_group
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=parallel.world_size_across_dp)
    try:
        with (
            mock.patch("torch.distributed.new_group", lambda ranks, **_: new_group(ranks, backend="fake")),
            mock.patch("vllm.distributed.parallel_state._node_count", lambda _: 1),
            mock.patch("vllm.distributed.device_communicators.shm_broadcast.MessageQueue"),
        ):
            parallel_state.init_distributed_environment(parallel.world_size, rank, local_rank=rank, backend="fake")
            parallel_state.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
