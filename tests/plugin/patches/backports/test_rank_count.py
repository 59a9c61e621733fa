from unittest import mock

import torch


def scenario():
    from vllm.v1.sample.ops import logprobs
    from vllm.v1.sample.sampler import Sampler

    from vllm_gaudi.plugin.patches.backports import rank_count

    scores = torch.tensor([[1.0, 3.0, 3.0, 0.0]] * 2)
    with mock.patch.object(
        rank_count, "batched_count_greater_than", wraps=rank_count.batched_count_greater_than
    ) as ours:
        logprobs.batched_count_greater_than(scores, scores[:, :1])
        ranks = Sampler.gather_logprobs(scores, 1, torch.tensor([2, 0]))[2]
    return ours.call_count, ranks.tolist()


def test_both_modules_count_ranks_with_our_function(in_patched_vllm):
    assert in_patched_vllm(scenario) == (2, [2, 3])
