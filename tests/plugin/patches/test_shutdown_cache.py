from unittest import mock

import pytest


def scenario():
    from vllm.v1.engine import core

    from vllm_gaudi.plugin.patches import shutdown_cache

    shutdown_cache.apply()
    shutdown_cache.apply()
    with mock.patch("torch.accelerator.empty_cache", side_effect=RuntimeError) as empty_cache:
        core.cleanup_dist_env_and_memory()
    with mock.patch("gc.collect", side_effect=RuntimeError), pytest.raises(RuntimeError):
        core.cleanup_dist_env_and_memory()
    del core.cleanup_dist_env_and_memory
    with pytest.raises(AttributeError):
        shutdown_cache.apply()
    return empty_cache.call_count


def test_only_the_error_of_emptying_caches_is_dropped(in_vllm):
    assert in_vllm(scenario) == 1
