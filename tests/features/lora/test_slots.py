import random

import numpy as np
import pytest
import torch

from vllm_gaudi.features.lora.adapter import Adapter
from vllm_gaudi.features.lora.linear import SlotSpace
from vllm_gaudi.features.lora.slots import AdapterSlots, Holders
from vllm_gaudi.step.types import Request

SPACE = SlotSpace(slots=3, rank=2, dtype=torch.float32)


class Layer:
    def __init__(self):
        self.held = {0: None}
        self.fills = 0

    def fill(self, slot_rows, pairs):
        self.held[1 + int(slot_rows[0]) // SPACE.rank] = pairs
        self.fills += 1


@pytest.mark.parametrize("seed", range(5))
def test_each_token_finds_its_own_adapter_and_one_in_place_is_not_copied_again(cpu, seed):
    rng = random.Random(seed)
    layer = Layer()
    slots = AdapterSlots(Holders([layer]), SPACE, 8, cpu)
    names = [None] * 8
    for _ in range(200):
        row = rng.randrange(8)
        slots.release(row)
        names[row] = rng.choice([None, 1, 2, 3, 4, 5, 6])
        request = Request("id", np.zeros(1), 1)
        slots.admit(row, request.with_attached(Adapter(names[row], {0: names[row]})) if names[row] else request)

        running = {None, *rng.sample(range(1, 7), SPACE.slots)}
        rows = [row for row in rng.choices(range(8), k=12) if names[row] in running]
        expected_fills = layer.fills + len({names[row] for row in rows} - set(layer.held.values()))
        found = slots.for_tokens(np.array(rows, np.int64))
        assert [layer.held[slot] for slot in found] == [names[row] for row in rows]
        assert layer.fills == expected_fills
