import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from vllm_gaudi.ops import Kernels, kernels_for, rms_norm, rotary
from vllm_gaudi.ops.cpu import cpu_linear, cpu_rms_norm, halve
from vllm_gaudi.ops.kernels import torch_for


@pytest.mark.parametrize("shape", [(5, 16), (5, 3, 16)])
def test_rms_norm(device, shape):
    x, weight = torch.randn(shape) / 10, torch.randn(16)
    expected = x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight
    actual = rms_norm(x.to(device.type), weight.to(device.type), 0.01, fused=device.kernels.rms_norm)
    torch.testing.assert_close(actual.cpu(), expected)
    torch.testing.assert_close(cpu_rms_norm(x, (16,), weight, 0.01), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [8, 3])
def test_rotary_is_a_complex_rotation(device, interleaved, pairs):
    x, angles = torch.randn(5, 2, 16), torch.randn(5, pairs)
    real = torch.arange(pairs) * (1 + interleaved)
    imaginary = real + (1 if interleaved else pairs)
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles)[:, None]
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    inputs = (each.to(device.type) for each in (x, angles.cos(), angles.sin()))
    torch.testing.assert_close(rotary(*inputs, interleaved=interleaved, fused=device.kernels.rotary).cpu(), expected)


@pytest.mark.parametrize("rows", [1, 2, 5, 9, 64, 65])
@pytest.mark.parametrize("outer", [1, 70, 128])
def test_cpu_linear(rows, outer):
    x, weight, bias = torch.randn(rows, 50)[:, 3:27], torch.randn(24, outer).t(), torch.randn(outer)
    for each in (weight, weight.contiguous()):
        torch.testing.assert_close(cpu_linear(x, each, bias), F.linear(x, weight, bias), atol=1e-4, rtol=0)


needs_fbgemm = pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="needs an x86 processor")


@needs_fbgemm
@pytest.mark.parametrize("published", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_halved_weight_keeps_every_bit(published, scale):
    torch.manual_seed(0)
    weight, bias = (scale * torch.randn(70, 24)).to(published).float(), torch.randn(70)
    expected = weight.clone()
    assert halve(weight)
    weight.zero_()  # so that only the copy can give the answer
    assert torch.equal(cpu_linear(torch.eye(24), weight), expected.t())
    assert torch.equal(
        cpu_linear(torch.eye(24)[None], weight), expected.t()[None]
    )  # transformers' code has a batch axis
    x = torch.randn(3, 50)[:, 3:27]
    torch.testing.assert_close(
        cpu_linear(x, weight, bias), F.linear(x, expected, bias), atol=1e-5 + 1e-5 * scale, rtol=0
    )


@needs_fbgemm
@pytest.mark.parametrize("value", [1 + 2**-12, 2**-60, 2**100, torch.inf, torch.nan])
def test_a_weight_that_would_change_is_not_halved(value):
    assert not halve(torch.tensor([[1.0, value]]))


def test_the_kernel_table():
    assert kernels_for("GAUDI3", "1.24.1.482") == Kernels(True, True, True, True, None)
    assert kernels_for("GAUDI2", "1.20.0.543").experts_per_call == 64
    assert kernels_for("GAUDI", "1.24.1") == kernels_for("GAUDI2", "1.9.0") == kernels_for("GAUDI2", "") == Kernels()
    assert (torch_for("1.24.1.482"), torch_for("1.24.0.1"), torch_for("1.99.0")) == ("2.11", "2.10", None)


def test_ops_import_with_torch_alone_and_the_stages_without_vllm():
    script = """
import sys
sys.modules.update(vllm=None, pydantic=None, psutil=None, habana_frameworks=None)
import vllm_gaudi.ops
del sys.modules["pydantic"], sys.modules["psutil"]
import vllm_gaudi.runner.runner, vllm_gaudi.runner.quick_warmup
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
