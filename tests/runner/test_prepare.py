import pytest

from tests.support.toy import LIMITS, plan, request, toy_runner
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.step.shapes import DecodeShape, MixedShape


@pytest.fixture
def prepare(device):
    return toy_runner(device).prepare


def tokens_of(prepare, batch):
    return batch.buffer[prepare.cache.layout.tokens_offset :][: batch.shape.tokens].tolist()


def test_a_prompt_is_padded_into_block_zero(prepare):
    batch = prepare(plan([request("a", [7, 8, 9])], {"a": [5]}, a=(0, 3)))
    assert tokens_of(prepare, batch) == [[7, 0, 80], [8, 1, 81], [9, 2, 82]] + [[0, 0, 0]] * 29
    assert batch.buffer[:2].tolist() == [[2, 0, 2], [0, LIMITS.max_rows, 0]]
    assert batch.num_tokens == 3
    assert isinstance(batch.shape, MixedShape)


def test_decodes_come_first_and_name_their_row_instead_of_a_token(prepare):
    prepare(plan([request("a", [1]), request("b", range(16))], {"a": [1], "b": [2]}, a=(0, 1), b=(0, 16)))
    batch = prepare(plan([request("c", [3, 4])], {"c": [6], "b": [9]}, c=(0, 2), b=(16, 1)))
    assert tokens_of(prepare, batch)[:3] == [[~1, 16, 144], [3, 0, 96], [4, 1, 97]]
    assert [each.id for each in batch.sampling] == ["b", "c"]


def test_a_chunk_that_does_not_end_its_prompt_samples_nothing(prepare):
    batch = prepare(plan([request("a", range(20))], {"a": [1, 2]}, a=(0, 19)))
    assert (batch.sampling, batch.prefilling, batch.shape.samples) == ([], ["a"], 0)
    last = prepare(plan(a=(19, 1)))
    assert tokens_of(prepare, last)[0] == [19, 19, 35]
    assert isinstance(last.shape, DecodeShape)
    assert len(last.sampling) == 1


def test_a_resumed_request_recomputes_its_output_in_new_blocks(prepare):
    prepare(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 2)))
    assert prepare(plan(released=["a", "never-ran"])) is None
    batch = prepare(plan([request("a", [1, 2, 3, 4], prompt_length=2)], {"a": [3]}, a=(0, 3)))
    assert tokens_of(prepare, batch)[2] == [3, 2, 50]
    assert not batch.sampling


def test_an_id_can_finish_and_start_again_in_one_step(prepare):
    for token in range(3 * LIMITS.max_rows):
        batch = prepare(plan([request("a", [token])], {"a": [1]}, released=["a"], a=(0, 1)))
        assert tokens_of(prepare, batch)[0][0] == token


@pytest.mark.parametrize(
    "steps",
    [[(2, 3)], [(0, 3)], [(2, 1)], [(0, 2), (2, 2)], [(0, 2), (3, 1)], [(0, 2), (2, 1), (2, 1)]],
    ids=["past the prompt", "across its end", "never sampled", "two at once", "a gap", "one that is overwritten"],
)
def test_a_token_that_nobody_has_is_an_assertion(prepare, steps):
    prepare(plan([request("former", [1, 2])], {"former": [1]}, former=(0, 2)))  # leaves a token in the same row
    prepare(plan([request("a", [1, 2])], {"a": [1]}, released=["former"]))
    for step in steps[:-1]:
        prepare(plan(a=step))
    with pytest.raises(AssertionError, match="neither the host nor the device"):
        prepare(plan(a=steps[-1]))


def test_a_token_without_a_block_is_an_assertion(prepare):
    prepare(plan([request("former", range(20))], {"former": [1, 2]}, former=(0, 20)))
    with pytest.raises(AssertionError, match="no block"):
        prepare(plan([request("a", range(20))], {"a": [3]}, released=["former"], a=(0, 17)))


def test_a_request_without_tokens_is_an_assertion(prepare):
    with pytest.raises(AssertionError, match="without tokens"):
        prepare(plan([request("a", [1, 2])], {"a": [1]}, a=(0, 0)))


def test_every_part_hears_of_each_admission_and_release():
    class Listener(list):
        def admit(self, row, request):
            self.append((row, request.id))

        def release(self, row):
            self.append((row, None))

    parts = [Listener(), Listener()]
    rows = Rows(2, parts)
    for request_id in "aba":
        rows.admit(request(request_id, [1]))
    rows.release("b")
    rows.release("never admitted")
    assert parts == [[(0, "a"), (1, "b"), (0, None), (0, "a"), (1, None)]] * 2
