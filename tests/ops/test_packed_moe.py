"""The FP8 experts, against a loop that rounds what the kernel is documented to round."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.devices import needs_standin
from vllm_gaudi.ops import Kernels
from vllm_gaudi.ops.packed_moe import Fp8Experts
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.decode import round_to_fp8
from vllm_gaudi.weights.packing import Packing

FIRST = 3
LOCAL = 5


def rounded(x, peak):
    scale = (x.abs().amax() if peak is None else peak) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@needs_standin
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("per_call", [None, 2])
def test_it_matches_a_plain_loop(card, static, weight_on_input, per_call):
    torch.manual_seed(0)
    input_peak = torch.tensor(2.0) if static else None
    inner_peaks = [torch.tensor(1.0 + expert) if static else None for expert in range(LOCAL)]  # many entries saturate
    gate_up, down = ([round_to_fp8(torch.randn(shape) / 4) for _ in range(LOCAL)] for shape in ((48, 32), (32, 24)))
    x = torch.randn(20, 32)
    weights, ids = torch.randn(20, 10).softmax(-1).topk(3)

    expected = torch.zeros_like(x)
    for token, choice in torch.nonzero((ids >= FIRST) & (ids < FIRST + LOCAL)).tolist():
        expert = ids[token, choice] - FIRST
        before, after = (weights[token, choice], 1) if weight_on_input else (1, weights[token, choice])
        gate, up = gate_up[expert].linear(rounded(before * x[token], input_peak)).chunk(2)
        expected[token] += after * down[expert].linear(rounded(F.silu(gate) * up, inner_peaks[expert]))

    def packed(matrix, peak):
        packing = Packing("hpu", torch.float32, stays_packed=True, fp8_kernel=True)
        return packing(formats.FP8_AT_LOAD, matrix, peak and peak / 448)

    matrices = [packed(matrix, input_peak) for matrix in gate_up], list(map(packed, down, inner_peaks))
    experts = Fp8Experts(*matrices, "silu", FIRST, weight_on_input)
    actual = experts.run(x.to("hpu"), weights.to("hpu"), ids.to("hpu"), Kernels(experts_per_call=per_call)).cpu()
    assert (actual - expected).abs().max() < 0.01 * expected.abs().max()  # the result is in bfloat16
