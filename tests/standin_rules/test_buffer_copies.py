"""Only one direct index_copy_ on a graph's input stays in place."""

import pytest
import torch

from tests.standin_rules.custom_ops import double
from tests.standin_rules.tensors import bucketed, indices, ramp
from tests.support.devices import needs_standin

pytestmark = needs_standin


def write_once(cache, slots, rows):
    cache.index_copy_(0, slots, rows)
    return cache.view(-1, 8).index_select(0, slots)


def write_twice(cache, slots, rows):
    cache.index_copy_(0, slots, rows)
    cache.index_copy_(0, slots + 1, rows)


def write_through_view(cache, slots, rows):
    cache.view(-1, 2, 2).index_copy_(0, slots, rows.view(-1, 2, 2))


def assign_by_index(cache, slots, rows):
    cache[slots] = rows


def assign_to_slice(cache, slots, rows):
    cache[:2] = rows


def add_to_all(cache, slots, rows):
    cache.add_(rows[0])


def replace_all(cache, slots, rows):
    cache.copy_(rows[0])


def write_intermediate(cache, slots, rows):
    fresh = cache * 2
    fresh[slots] = rows
    return fresh


def read_then_write(cache, slots, rows):
    cache.index_copy_(0, slots, cache.index_select(0, slots) + rows)


def write_then_eager_read(cache, slots, rows):
    cache.index_copy_(0, slots, rows)
    return double(cache)


def cost_of(standin, function, **options):
    torch._dynamo.reset_code(function.__code__)
    return standin.compiled_cost(function, ramp(8, 4), indices(0, 2), ramp(2, 4), **options)


@pytest.mark.parametrize(
    ("function", "copies", "old_copies"),
    [
        (write_once, 0, 0),
        (write_twice, 1, 1),
        (write_through_view, 1, 1),
        (assign_by_index, 1, 1),
        (assign_to_slice, 1, 1),
        (add_to_all, 0, 1),
        (replace_all, 0, 0),
        (write_intermediate, 0, 0),
        (read_then_write, 0, 1),
        (write_then_eager_read, 0, 1),
    ],
)
def test_which_writes_copy_the_buffer(standin, function, copies, old_copies):
    assert cost_of(standin, function)["buffer_copies"] == copies
    assert cost_of(standin, function, use_generic_reinplacer=False)["buffer_copies"] == old_copies


@pytest.mark.parametrize(("name", "value"), [("STANDIN_SOFTWARE", "1.19.0"), ("PT_HPU_USE_GENERIC_REINPLACER", "0")])
def test_variables_that_select_the_old_rule(standin, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert cost_of(standin, write_then_eager_read)["buffer_copies"] == 1


def test_the_option_outranks_the_variable(standin, monkeypatch):
    monkeypatch.setenv("PT_HPU_USE_GENERIC_REINPLACER", "0")
    assert cost_of(standin, write_then_eager_read, use_generic_reinplacer=True)["buffer_copies"] == 0


def test_a_written_input_that_shares_memory_with_another_is_copied(standin):
    def write_first(keys, values, slots):
        keys.index_copy_(0, slots, values.index_select(0, slots))

    keys, values = ramp(2, 8, 4)
    assert standin.compiled_cost(write_first, keys, values, indices(0, 2))["buffer_copies"] == 1


def test_the_bytes_are_those_of_each_launch(standin):
    torch._dynamo.reset_code(assign_by_index.__code__)
    compiled = standin.compile(assign_by_index)
    for length in (8, 20):
        cost = standin.cost(compiled, bucketed(ramp(length, 4)), indices(0, 2), ramp(2, 4))
        assert cost["buffer_copy_bytes"] == length * 4 * 4
    assert cost["graphs"] == 0
    (finding,) = standin.findings()
    assert "float32[8, 4]" in finding
    assert "aten::index_put_" in finding
