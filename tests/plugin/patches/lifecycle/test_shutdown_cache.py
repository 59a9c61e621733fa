from unittest import mock


def scenario():
    from vllm.v1.engine import core

    with (
        mock.patch("torch.accelerator") as accelerator,
        mock.patch("torch._C._host_emptyCache", create=True) as empty_host_cache,
        mock.patch("vllm.distributed.parallel_state.destroy_distributed_environment") as destroy,
    ):
        core.cleanup_dist_env_and_memory()
    return destroy.call_count, len(accelerator.mock_calls), empty_host_cache.call_count


def test_the_ranks_part_and_no_cache_of_torch_is_emptied(in_patched_vllm):
    assert in_patched_vllm(scenario) == (1, 0, 0)
