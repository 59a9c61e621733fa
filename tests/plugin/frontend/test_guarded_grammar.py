"""Looking ahead over drafts, and the time that a library may take."""

import itertools
from unittest import mock

import pytest
import torch

from vllm_gaudi.plugin.frontend.guarded_grammar import GuardedGrammar


class Counting:
    """Allows 0, 1 and 2 in that order, and then nothing."""

    def __init__(self):
        self.taken = 0

    def accept_tokens(self, request_id, tokens):
        accepted = tokens == [self.taken]
        self.taken += accepted
        return accepted

    def rollback(self, count):
        self.taken -= count

    def fill_bitmask(self, bitmask, row):
        bitmask[row] = (1 << self.taken) * (self.taken < 3)


def look_ahead(grammar, drafts):
    """As vLLM does it."""
    masks = torch.zeros(len(drafts) + 1, 1, dtype=torch.int32)
    with grammar.looking_ahead():
        for place, draft in enumerate(drafts):
            grammar.fill_bitmask(masks, place)
            assert grammar.accept_tokens("id", [draft])
        grammar.fill_bitmask(masks, len(drafts))
        grammar.rollback(len(drafts))
    return masks.flatten().tolist()


@pytest.mark.parametrize(
    ("drafts", "masks"), [([0, 1, 2], [1, 2, 4, -1]), ([0, 5, 1], [1, 2, 2, 2]), ([5, 0, 1], [1, 1, 1, 1])]
)
def test_a_fault_past_a_draft_does_not_end_a_request_that_never_gets_there(drafts, masks):
    reports = []
    grammar = GuardedGrammar(Counting(), 8, reports.append)
    assert look_ahead(grammar, drafts) == masks
    assert grammar.accept_tokens("id", [0])
    assert reports == []


def test_one_that_gets_there_ends_with_the_reason():
    reports = []
    grammar = GuardedGrammar(Counting(), 8, reports.append)
    look_ahead(grammar, [0, 1, 2])
    assert not grammar.accept_tokens("id", [0, 1, 2, 7])
    assert reports == ["The grammar cannot go on: no token can follow"]


@pytest.mark.parametrize(("seconds", "masks"), [([0.05], None), ([1.5, *[0.0] * 20], None), ([0.55], 5), ([2.5], 1)])
def test_a_grammar_may_be_slow_at_times_but_not_for_long(seconds, masks):
    readings = itertools.accumulate(step for spent in itertools.cycle(seconds) for step in (0, spent))
    grammar = GuardedGrammar(Counting(), 32, print)
    faults = []
    with mock.patch("time.thread_time", readings.__next__):
        for _ in range(200):
            grammar.fill_bitmask(torch.zeros(1, 1, dtype=torch.int32), 0)
            faults.append(grammar.fault)
    assert next((count for count, fault in enumerate(faults, 1) if fault), None) == masks
