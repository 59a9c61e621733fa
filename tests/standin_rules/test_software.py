"""The stand-in as other, or faulty, software."""

import importlib.metadata
import math

import pytest
import torch

from tests.standin_rules.tensors import ramp
from tests.support.devices import load_bridge, needs_standin
from vllm_gaudi.ops.kernels import torch_for

pytestmark = needs_standin


def test_the_version_suits_torch_or_is_the_variable_s(standin, monkeypatch):
    assert torch.__version__.startswith(torch_for(importlib.metadata.version("habana-torch-plugin")) + ".")
    monkeypatch.setenv("STANDIN_SOFTWARE", "1.19.0.561")
    assert importlib.metadata.version("habana-torch-plugin") == "1.19.0.561"
    assert importlib.metadata.version("pytest") == pytest.__version__


@pytest.mark.parametrize(
    ("software", "option"),
    [
        ("1.24.1", "use_eager_fallbacks"),
        ("1.24.1", "use_graph_freezing"),
        ("1.19.0", "use_generic_reinplacer"),
        ("1.19.0", "enable_synapse_input_reuse"),
    ],
)
def test_an_option_that_the_software_lacks_is_refused(standin, monkeypatch, software, option):
    monkeypatch.setenv("STANDIN_SOFTWARE", software)
    with pytest.raises(Exception, match=f"no backend option {option}"):
        standin.compile(lambda x: x + 1, **{option: False})(ramp(2))


@pytest.mark.parametrize("log1p", [torch.log1p, torch.Tensor.log1p_])
def test_a_broken_log1p_loses_small_arguments(standin, monkeypatch, log1p):
    x = torch.tensor([1e-10, 1.0])
    assert log1p(x.to("hpu")).tolist() == pytest.approx([1e-10, math.log(2)], abs=0, rel=1e-6)
    monkeypatch.setenv("STANDIN_BREAK", "moe log1p")
    assert log1p(x.to("hpu")).tolist() == pytest.approx([0, math.log(2)], abs=0, rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "text"),
    [("", "Allocation failed"), ("workspace", "workspace Allocation of size"), ("allocator", "failed to allocate")],
)
def test_the_texts_of_a_full_card(standin, monkeypatch, kind, text):
    monkeypatch.setenv("STANDIN_OUT_OF_MEMORY", kind)
    hpu = load_bridge().hpu
    hpu.get_device_name()
    free, _ = hpu.mem_get_info()
    with pytest.raises(RuntimeError, match=text):
        torch.empty(free + 1, dtype=torch.uint8, device="hpu")
