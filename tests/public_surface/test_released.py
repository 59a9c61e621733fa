"""The metrics are held by end_to_end/served/test_monitoring.py, and the JSON of `plan` and `check` by tests/cli."""

import inspect
import pkgutil
import subprocess
from operator import attrgetter

import pytest
import torch

from tests.public_surface import released
from tests.support.devices import ROOT
from tests.support.toy import plain_attention
from vllm_gaudi import ops
from vllm_gaudi.config.settings import Settings


@pytest.mark.parametrize("name", released.OPS)
def test_each_call_into_the_ops_binds_as_it_did(name):
    then = inspect.signature(eval(f"lambda {released.OPS[name]}: None")).parameters
    now = inspect.signature(attrgetter(name)(ops)).parameters
    assert name.partition(".")[0] in ops.__all__
    for place, parameter in enumerate(then.values()):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            assert list(now)[place] == parameter.name
            assert now[parameter.name].kind is parameter.kind
        assert parameter.default in (parameter.empty, now[parameter.name].default)
    assert [added for added in now.values() if added.name not in then and added.default is added.empty] == []


def test_a_program_written_for_the_first_release_gets_its_results():
    torch.manual_seed(0)
    keys, values = torch.randn(2, 5, 2, 64)
    queries = torch.randn(5, 8, 64)
    rule = ops.AttentionRule(scale=0.125)
    cache = ops.KVCache.zeros(blocks=8, block_size=128, kv_heads=2, head_size=64, dtype=torch.float32, device="cpu")
    cache.write(3 * 128 + torch.arange(5), keys, values)
    blocks = ops.BlockList.join([[3]], block_size=128, pad_to=4)

    expected = plain_attention(queries, keys, values, rule)
    prefill = ops.prefill_attention(queries, torch.arange(5), torch.zeros(5).long(), cache, blocks, rule)
    torch.testing.assert_close(prefill, expected)
    torch.testing.assert_close(ops.paged_attention(queries[4:], torch.tensor([4]), cache, blocks, rule), expected[4:])
    assert torch.equal(cache.keys[3 * 128 :][:5], keys)
    assert ops.kernels_for("GAUDI3", "1.24.1.482") == ops.Kernels(True, True, True, True, None)


@pytest.mark.parametrize("name", released.VARIABLES)
def test_each_variable_keeps_its_default_and_is_still_read(name):
    default, other = released.VARIABLES[name]
    assert Settings.read({name: default}) == Settings.read({}) != Settings.read({name: other})


@pytest.mark.parametrize("target", released.ENTRY_POINTS)
def test_an_earlier_editable_install_finds_its_entry_points(target):
    assert callable(pkgutil.resolve_name(target))


def test_the_make_targets_exist():
    done = subprocess.run(["make", "--dry-run", *released.MAKE_TARGETS], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
