"""What has gone wrong on real cards goes wrong on the stand-in, or is refused."""

import pytest
import torch

from tests.standin_rules.tensors import ramp
from tests.support.devices import load_bridge, needs_standin

pytestmark = needs_standin


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_sine_and_cosine_fail_for_large_angles(standin, function):
    angles = torch.tensor([1.0, 196_608.0, 200_000.0, -200_000.0])
    for run in (function, standin.compile(lambda x: function(x))):
        is_right = torch.isclose(run(angles.to("hpu")).cpu(), function(angles))
        assert is_right.tolist() == [True, True, False, False]


COMPLEX = {
    "an upload": lambda x: torch.ones(2, dtype=torch.complex64).to("hpu"),
    "a fresh tensor": lambda x: torch.empty(2, dtype=torch.complex64, device="hpu"),
    "a cast": lambda x: x.to(torch.complex64),
    "a view": torch.view_as_complex,
    "a result": lambda x: torch.polar(x, x),
}


@pytest.mark.parametrize("way", COMPLEX)
def test_complex_tensors_are_refused(standin, way):
    with pytest.raises(RuntimeError, match="Complex datatype is not supported"):
        COMPLEX[way](ramp(3, 2))


def test_a_gather_of_more_than_512_mib_is_refused(standin):
    table = torch.zeros(1, 1 << 18, device="hpu")
    with pytest.raises(RuntimeError, match="may hang a card"):
        table.index_select(0, torch.zeros(513, dtype=torch.int64, device="hpu"))


@pytest.mark.parametrize(("delay", "is_found"), [(0, False), (1, False), (2, True)])
def test_at_most_two_steps_may_be_unawaited(standin, delay, is_found):
    hpu = load_bridge().hpu
    standin.compiler.clear_findings()
    events = []
    for _ in range(4):
        buffer = torch.empty(8, 3, dtype=torch.int32, device="hpu")
        buffer[:2].copy_(torch.ones(2, 3, dtype=torch.int32), non_blocking=True)
        buffer.add_(1)
        events.append(hpu.Event())
        events[-1].record()
        if len(events) > delay:
            events.pop(0).synchronize()
    assert any("running ahead" in line for line in standin.findings()) == is_found


def routing(dtype=torch.bfloat16, ids_dtype=torch.int64):
    """Two tokens for one expert."""
    x = torch.ones(2, 32, dtype=dtype, device="hpu")
    return x, torch.zeros(2, 1, dtype=ids_dtype, device="hpu"), x.new_ones(2, 1)


def test_the_kernel_for_experts_with_biases_faults_gaudi_2(standin, monkeypatch):
    x, ids, weights = routing()
    matrices = [[x.new_ones(shape)] for shape in ((64, 32), (32, 32), (64,), (32,))]

    def run():
        kernel = torch.ops.hpu.mixture_of_experts.bias_fused_weights
        return kernel(x, ids, weights, *matrices, permuted_weights=True, experts_min=0, experts_max=0)

    assert run().isfinite().all()
    monkeypatch.setenv("STANDIN_GENERATION", "GAUDI2")
    with pytest.raises(RuntimeError, match="instruction cache"):
        run()


def mxfp4(x, ids, weights):
    codes = [[x.new_ones(rows, 16, dtype=torch.uint8)] for rows in (64, 32)]
    biases = [[x.new_ones(rows)] for rows in (64, 32)]
    exponents = [[x.new_ones(rows, 1, dtype=torch.uint8)] for rows in (64, 32)]
    options = {"block_size": 32, "permuted_weights": True, "experts_min": 0, "experts_max": 0, "is_fp4": True}
    kernel = torch.ops.hpu.mixture_of_experts.bias_mxfp4_fused_weights
    return kernel(x, ids, weights, *codes, *biases, *exponents, **options)


def test_the_mxfp4_kernel_runs_only_in_a_graph_on_bfloat16_and_int32(standin):
    compiled = standin.compile(mxfp4)
    assert compiled(*routing(ids_dtype=torch.int32)).isfinite().all()
    with pytest.raises(NotImplementedError, match="no eager form"):
        mxfp4(*routing(ids_dtype=torch.int32))
    for inputs in (routing(), routing(torch.float16, torch.int32)):
        with pytest.raises(TypeError, match="int32 routing ids and bfloat16"):
            compiled(*inputs)


def test_block_scales_must_divide_both_matrices_and_need_new_software(standin, monkeypatch):
    codes = torch.ones(8, 8).to(torch.float8_e4m3fn).to("hpu")

    def product(*shape):
        scales = (torch.ones(8, 2, device="hpu"), torch.ones(shape, device="hpu"))
        return torch.ops.hpu.fp8_gemm_v2(codes, False, codes, False, None, torch.float32, *scales)

    assert (product(2, 2) == 8).all()
    with pytest.raises(ValueError, match="must divide"):
        product(2, 3)
    monkeypatch.setenv("STANDIN_SOFTWARE", "1.19.0")
    with pytest.raises(ValueError, match="takes no block scales"):
        product(2, 2)
