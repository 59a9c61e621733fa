import importlib

import pytest
import torch


def scenario():
    from vllm_gaudi.ops.sampling import batched_count_greater_than
    from vllm_gaudi.plugin.patches import rank_count

    rank_count.apply()
    rank_count.apply()
    if not rank_count.installed.compiled_rank_count_modules:
        return None
    modules = [importlib.import_module(name) for name in rank_count.installed.compiled_rank_count_modules]
    assert all(module.batched_count_greater_than is batched_count_greater_than for module in modules)
    ranks = modules[1].Sampler.gather_logprobs(torch.tensor([[1.0, 3.0, 3.0, 0.0]] * 2), 1, torch.tensor([2, 0]))[2]
    del modules[1].batched_count_greater_than
    with pytest.raises(AttributeError, match="no longer has"):
        rank_count.apply()
    return ranks.tolist()


def test_both_modules_count_ranks_with_our_function(in_vllm):
    if (ranks := in_vllm(scenario)) is None:
        pytest.skip("this vLLM has no such function")
    assert ranks == [2, 3]
