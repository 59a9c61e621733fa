"""FP8 weights with block scales keep the checkpoint's numbers, on whichever kernel they run."""

import pytest
import torch

from tests.support.devices import needs_standin
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.card import Card
from vllm_gaudi.ops import Experts, Kernels, mixture_of_experts
from vllm_gaudi.ops.fp8 import FP8
from vllm_gaudi.ops.packed import ScaledMatrix
from vllm_gaudi.ops.packed_moe import BlockExperts
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.packing import Packing

pytestmark = needs_standin
BLOCK = 16
LAYOUT = formats.fp8((BLOCK, BLOCK), "dynamic")


def in_blocks(*heights, columns):
    """Stacked projections, and the weight that they stand for. No code is so small that Gaudi 2 would round it."""
    by_row = [
        (torch.rand(-(-rows // BLOCK), columns // BLOCK) / 2000).repeat_interleave(BLOCK, 0)[:rows] for rows in heights
    ]
    scales = torch.cat(by_row)
    codes = torch.randint(-448, 449, (len(scales), columns)).to(FP8)
    return ScaledMatrix(codes, scales), codes.float() * scales.repeat_interleave(BLOCK, 1)


@pytest.mark.parametrize("limit", [448.0, 224.0])
@pytest.mark.parametrize("block_kernel", ["product", None])
@pytest.mark.parametrize(("heights", "columns"), [((48,), 32), ((32, 16), 16), ((40,), 32), ((24, 24), 32)])
def test_a_product_reads_the_checkpoints_numbers(card, heights, columns, block_kernel, limit):
    torch.manual_seed(0)
    matrix, weight = in_blocks(*heights, columns=columns)
    packed = Packing("hpu", torch.float32, True, limit, fp8_kernel=True, block_kernel=block_kernel)(LAYOUT, matrix)
    torch.testing.assert_close(packed.linear(torch.eye(columns).to("hpu")).cpu().T, weight, atol=0, rtol=1e-5)


@pytest.mark.parametrize("per_call", [None, 2])
def test_experts_match_their_widened_twins(card, per_call):
    torch.manual_seed(0)
    pairs = [[in_blocks(rows, columns=columns) for _ in range(3)] for rows, columns in ((96, 32), (32, 48))]
    packing = Packing("hpu", torch.bfloat16, True, fp8_kernel=True, block_kernel="experts")
    experts = BlockExperts(*([packing(LAYOUT, matrix) for matrix, _ in each] for each in pairs), "silu", 2, False)
    x = torch.randn(20, 32).bfloat16()
    weights, ids = torch.randn(20, 6).softmax(-1).topk(3)
    actual = experts.run(x.to("hpu"), weights.to("hpu"), ids.to("hpu"), Kernels(experts_per_call=per_call)).cpu()
    twins = Experts(*([weight for _, weight in each] for each in pairs), first=2)
    expected = mixture_of_experts(x.float(), weights, ids, twins)
    assert (actual - expected).norm() < 0.01 * expected.norm()  # rounding the weights again would give 0.04


def test_old_software_is_not_given_block_scales(card):
    old = Card(Settings())
    old._choose_kernels("GAUDI3", "1.19.0", Settings())
    assert (card.kernels.fp8_block_gemm, old.kernels.fp8_block_gemm) == (True, False)
