"""Gathered experts in every stored form, against a loop over the widened ones."""

from dataclasses import replace

import pytest
import torch

from tests.support.devices import needs_standin
from vllm_gaudi.ops import Experts, mixture_of_experts
from vllm_gaudi.ops.fp8 import FP8, Fp8Matrix
from vllm_gaudi.ops.gathered_moe import StackedExperts
from vllm_gaudi.ops.moe import CLAMPED
from vllm_gaudi.ops.mxfp4 import Mxfp4Matrix
from vllm_gaudi.ops.packed import BlockMatrix, Int4Matrix, Int4Rows, ScaledMatrix, tensors_of
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.stack import IncomingStack

pytestmark = needs_standin
FIRST = 2
COUNT = 5
PACKING = Packing("cpu", torch.bfloat16, stays_packed=True)
SHAPES = ((128, 64), (64, 64))


def integers(rows, columns, reordered=False):
    codes, zeros = (torch.randint(-8, 8, (rows, count), dtype=torch.int8) for count in (columns, 2))
    groups = (torch.randperm(columns) // (columns // 2)).int() if reordered else None
    return ScaledMatrix(codes, (torch.rand(rows, 2) / 30).bfloat16().float(), zeros, groups)


def reordered(rows, columns):
    return integers(rows, columns, reordered=True)


def fp8_rows(rows, columns):
    return ScaledMatrix(torch.randn(rows, columns).to(FP8), torch.rand(rows, 1) / 5)


def fp8_blocks(rows, columns):
    scales = (torch.rand(rows // 32, columns // 32) / 5).bfloat16().float()
    return ScaledMatrix(torch.randn(rows, columns).to(FP8), scales.repeat_interleave(32, 0))


FORMS = {  # the matrix, its format, how it is packed, and what that must give
    "plain": (integers, formats.awq(32), {"stays_packed": False}, torch.Tensor),
    "int8": (integers, formats.int8((1, 32), False), {}, ScaledMatrix),
    "int8, reordered": (reordered, formats.gptq(8, 32, False, True, 2), {}, ScaledMatrix),
    "4 bits": (integers, formats.awq(32), {"int4_kernel": True}, Int4Matrix),
    "4 bits, reordered": (reordered, formats.awq(32), {"int4_kernel": True}, Int4Matrix),
    "4 bits, reordered, no kernel": (reordered, formats.awq(32), {}, Int4Matrix),
    "4 bits by rows": (integers, formats.awq(32), {"int4_experts": True}, Int4Rows),
    "FP8": (fp8_rows, formats.FP8_AT_LOAD, {"fp8_kernel": True}, Fp8Matrix),
    "FP8, widened": (fp8_rows, formats.FP8_AT_LOAD, {}, ScaledMatrix),
    "FP8 blocks": (fp8_blocks, formats.fp8((32, 32), "dynamic"), {"block_kernel": "experts"}, BlockMatrix),
}


def stacked(matrices):
    stack = IncomingStack(formats.FP8_AT_LOAD, [[]] * len(matrices), replace(PACKING, device="hpu", stacks=True))
    for index in reversed(range(len(matrices))):
        stack.place(index, matrices[index])
    return stack.take()


def assert_like_a_loop(experts, plain, tolerance):
    x = torch.randn(6, 64).bfloat16()
    weights, ids = torch.randn(6, 9).softmax(-1).topk(3)
    expected = mixture_of_experts(x.float(), weights, ids, plain)
    actual = experts.run(x.to("hpu"), weights.to("hpu"), ids.to("hpu")).cpu()
    assert (actual - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form(card, form, weight_on_input):
    torch.manual_seed(0)
    make, layout, how, kind = FORMS[form]
    matrices = [[make(*shape) for _ in range(COUNT)] for shape in SHAPES]
    stacks = [stacked([replace(PACKING, **how)(layout, matrix) for matrix in each])[1] for each in matrices]
    assert type(stacks[0]) is kind
    others = ("gelu", FIRST, weight_on_input)
    plain = Experts(*([matrix.widened(torch.float32) for matrix in each] for each in matrices), *others)
    assert_like_a_loop(StackedExperts(*stacks, *others, COUNT), plain, 0.08 if kind is Fp8Matrix else 0.02)


def test_mxfp4_with_biases(card):
    torch.manual_seed(0)

    def matrix(rows, columns):
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        return Mxfp4Matrix(codes, torch.randint(122, 126, (rows, columns // 32), dtype=torch.uint8))

    matrices = [[matrix(*shape) for _ in range(COUNT)] for shape in SHAPES]
    biases = [(4 * torch.randn(COUNT, rows)).bfloat16() for rows, _ in SHAPES]
    wide = ([matrix.widened(torch.float32) for matrix in each] for each in matrices)
    plain = Experts(*wide, CLAMPED, FIRST, False, *(list(bias.float()) for bias in biases))
    stacks = [stacked(each)[1] for each in matrices]
    experts = StackedExperts(*stacks, CLAMPED, FIRST, False, COUNT, *(bias.to("hpu") for bias in biases))
    assert_like_a_loop(experts, plain, 0.02)


def test_matrices_of_different_forms_get_no_stack_and_keep_no_room_for_one(card):
    matrices = [fp8_rows(8, 8), torch.randn(8, 8), torch.randn(8, 8)]
    placed, stack = stacked(matrices)
    assert stack is None
    for given, own in zip(matrices, placed, strict=True):
        for expected, actual in zip(tensors_of(given), tensors_of(own), strict=True):
            assert torch.equal(actual.cpu().float(), expected.float())
            assert actual.untyped_storage().nbytes() == expected.nbytes
