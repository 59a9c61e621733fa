import numpy as np
import pytest
import torch

from tests.support.toy import request
from vllm_gaudi.device.base import Download
from vllm_gaudi.runner.callback import callback
from vllm_gaudi.sampling.logprobs import write_report
from vllm_gaudi.step.types import Pooled, Report, Sampled

LOGITS = torch.tensor([[0.0, 3.0, 2.0, 1.0], [5.0, 6.0, 7.0, 8.0], [9.0, 9.0, 9.0, 9.0]])


def test_it_waits_only_when_asked_and_trims_the_padding():
    waits = []
    copy = Download(torch.tensor([4, 5, 99, 99], dtype=torch.int32), lambda: waits.append("waited"))
    finish = callback(Sampled([request("a", [0]), request("b", [0])], ["chunk"], copy))
    assert not waits
    result = finish()
    assert waits == ["waited"]
    assert result.request_ids == ["a", "b", "chunk"]
    assert result.token_ids == [[4], [5], []]
    assert result.logprobs is None


@pytest.mark.parametrize("sampled", [Sampled((), ["a"]), Pooled((), ["a"], (), None)])
def test_a_step_without_samples_waits_for_its_end(sampled):
    waits = []
    finish = callback(sampled, lambda: waits.append("waited"))
    assert not waits
    assert finish().request_ids == ["a"]
    assert waits == ["waited"]


def test_each_request_gets_the_best_tokens_or_its_own():
    own_ids = torch.tensor([[0, 0], [1, 0], [0, 0]])
    report = write_report(LOGITS, torch.tensor([2, 3, 0]), 3, False, own_ids)
    requests = [request("a", [0], logprobs=2), request("b", [0], logprob_token_ids=[1, 0])]
    result = callback(Sampled(requests, (), Report(Download(report), length=2, best=3)))()
    assert result.token_ids == [[2], [3]]
    assert result.logprobs.token_ids.tolist() == [[2, 1, 2], [3, 1, 0]]
    assert result.logprobs.values.tolist() == [[2, 3, 2], [8, 6, 5]]
    assert result.logprobs.ranks.tolist() == [2, 1]


def test_prompt_logprobs_join_across_chunks_without_padding():
    part = Download(write_report(LOGITS, torch.tensor([0, 1, 2]), 3, False))
    requests = [request("a", [0] * 4, prompt_logprobs=1), request("single", [0], prompt_logprobs=2)]
    reports = {"a": [Report(part, length=2, best=3), Report(part, length=1, best=3)], "single": []}
    scored = callback(Sampled(requests, (), Download(torch.tensor([1, 1])), reports))().prompt_logprobs
    assert scored["a"].values.tolist() == [[0, 3], [6, 8], [0, 3]]
    assert scored["single"].token_ids.shape == (0, 3)


def test_nan_is_reported_as_impossible():
    report = write_report(torch.full((1, 4), -torch.inf), torch.tensor([0]), 2, True)
    result = callback(Sampled([request("a", [0], logprobs=2)], (), Report(Download(report), length=1, best=2)))()
    assert np.isneginf(result.logprobs.values).all()
