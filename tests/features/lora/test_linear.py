from types import SimpleNamespace

import torch

from vllm_gaudi.features.lora import linear
from vllm_gaudi.features.lora.linear import LowRank, Pair, SlotSpace


def test_a_token_is_not_harmed_by_its_overflow_in_another_slot(cpu, monkeypatch):
    uncompiled = SimpleNamespace(device=cpu, compile=lambda function: function)
    layer = LowRank(4, [3], SlotSpace(slots=2, rank=1, dtype=torch.float32), uncompiled)
    layer.fill(torch.tensor([0]), [Pair(torch.full((1, 4), 3e38), torch.ones(1, 3))])
    layer.fill(torch.tensor([1]), [Pair(torch.ones(1, 4), torch.ones(1, 3))])
    monkeypatch.setattr(linear, "step_input", lambda name: torch.tensor([[0], [1], [2]]))
    assert layer(torch.ones(3, 4))[:, 0].tolist() == [0, torch.inf, 4]
