"""A step with few of many slots in use, against each token's own two products."""

import random

import pytest
import torch

from tests.support.devices import load_bridge, needs_standin
from tests.support.toy import LIMITS, WIDTH, Layer, Toy, plan, request, toy_runner
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.lora.adapter import Adapter
from vllm_gaudi.features.lora.linear import FEW_SLOTS, LowRank, Pair, SlotSpace
from vllm_gaudi.features.lora.slots import AdapterSlots, Holders
from vllm_gaudi.runner.warmup import every_shape, warm_up
from vllm_gaudi.step.buckets import Limits

SPACE = SlotSpace(slots=8, rank=2, dtype=torch.float32, gathers=True)
EIGHT_ROWS = Limits(32, 8, 16, LIMITS.block_size, 8)


class Adapted(Layer):
    def forward(self, positions, hidden_states, residual):
        return self.low_rank(hidden_states), hidden_states


@needs_standin
@pytest.mark.parametrize("compiled", [False, True])
@torch.inference_mode()
def test_each_token_gets_its_own_adapter_and_nothing_compiles(card, compiled):
    bridge = load_bridge()._compile
    bridge.clear_findings()
    model = Toy(depth=1, layer=Adapted)
    low_rank = model.layers[0].low_rank = LowRank(WIDTH, (24, 8), SPACE, Compiler(card, enabled=False))
    slots = AdapterSlots(Holders([low_rank]), SPACE, 8, card)
    runner = toy_runner(card, compiled, model, EIGHT_ROWS, parts=[slots])
    warm_up(runner, every_shape(runner), show_progress=False)
    runner.monitor.start(strict=True)
    pairs = [[Pair(torch.randn(2, WIDTH), torch.randn(2, size)) for size in (24, 8)] for _ in range(11)]
    plain = Toy(depth=1, layer=Adapted)
    rng = random.Random(0)
    counts = set()
    for _ in range(30):
        chosen = rng.choices([None, *range(11)], k=rng.randint(1, 8))
        length = rng.choice([1, 3])
        names = [str(row) for row in range(len(chosen))]
        admitted = [request(name, [int(name)] * length) for name in names]
        admitted = [
            each if number is None else each.with_attached(Adapter(number, {0: pairs[number]}))
            for each, number in zip(admitted, chosen, strict=True)
        ]
        runner.execute_model(plan(admitted, dict.fromkeys(names, (1,)), **dict.fromkeys(names, (0, length))))
        hidden = runner._unsampled
        runner.sample_tokens()()
        runner.prepare(plan(released=names))
        assert hidden.batch.shape.part_sizes == (FEW_SLOTS if len({*chosen} - {None}) <= FEW_SLOTS else 8,)
        counts.add(hidden.batch.shape.part_sizes)
        for row, number in enumerate(chosen):
            x = plain.embed.weight[row] + plain.places.weight[0]
            term = 0 if number is None else torch.cat([x @ a.T @ b for a, b in pairs[number]])
            torch.testing.assert_close(hidden.states.cpu()[row * length], plain.norm(x + term), atol=1e-3, rtol=0)
    assert len(counts) == 2
    assert not compiled or bridge.findings() == []
