import random

import numpy as np
import pytest
import torch

from tests.support.sampling import Bench
from tests.support.thinking import within_budget
from tests.support.toy import request
from vllm_gaudi.step.types import GrammarMask

VOCABULARY = 6
STEPS = 30


@pytest.mark.parametrize(("start", "end"), [([1], [2]), ([1], [3, 4, 2]), ([0, 1], [2, 3])])
@pytest.mark.parametrize("seed", range(3))
def test_the_end_is_forced_where_a_plain_search_says_so_also_after_preemption(device, seed, start, end):
    rng = random.Random(seed)
    logits = torch.randn(STEPS, 8, VOCABULARY, generator=torch.Generator().manual_seed(seed))
    prompts = [rng.choices([5, 0], k=3) + start * (row % 4 > 0) + [5] * rng.randrange(6) for row in range(8)]
    budgets = [0, 0, 1, 2, 3, 4, 7, 10**12]
    outputs = [[] for _ in prompts]
    forced = 0
    for step in range(STEPS):
        if step == 0 or rng.random() < 0.3:
            requests = [
                request(str(row), prompts[row] + outputs[row], len(prompts[row]), thinking_budget=budgets[row])
                for row in range(8)
            ]
            bench = Bench(device, VOCABULARY, requests, thinking_start=tuple(start), thinking_ends=(tuple(end),))
        for row, token in enumerate(bench.tokens(logits[step].numpy())):
            scores = within_budget(prompts[row], budgets[row], logits[step, row], outputs[row], start, end)
            assert token == scores.argmax()
            forced += token != logits[step, row].argmax()
            outputs[row].append(token)
    assert forced > 5


def test_the_end_outweighs_other_options_but_waits_for_a_grammar(device):
    thinker = request("a", [1], thinking_budget=0, allowed_token_ids=[0, 5], bad_words=[[2]])
    bench = Bench(device, VOCABULARY, [thinker], thinking_start=(1,), thinking_ends=((2,),))
    logits = [np.arange(VOCABULARY)]
    only_token_0 = GrammarMask(["a"], np.array([[1]], np.int32))
    assert [bench.tokens(logits, only_token_0), bench.tokens(logits), bench.tokens(logits)] == [[0], [2], [5]]
