"""Random matrices of every scheme, cut for random ranks and packed for each device, against the formats' libraries."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.devices import REAL_CARD
from tests.support.quantized import uneven
from tests.support.schemes import BLOCK, GROUP, SCHEMES
from vllm_gaudi.errors import StartupError
from vllm_gaudi.ops.fp8 import FP8, Fp8Matrix, fp8_limit
from vllm_gaudi.ops.kernels import largest_fp8
from vllm_gaudi.weights import formats
from vllm_gaudi.weights.formats import ALL, PER_CHANNEL, PER_TENSOR
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span, in_whole_blocks

LAYOUTS = {
    "fp8-static": formats.fp8(PER_TENSOR, "static"),
    "fp8-channel": formats.fp8(PER_TENSOR, "dynamic"),
    "fp8-block": formats.fp8((BLOCK, BLOCK), "dynamic", "weight_scale_inv"),
    "fp8-block-exponents": formats.fp8((BLOCK, BLOCK), "dynamic", "weight_scale_inv"),
    "compressed-fp8-weights-only": formats.fp8(PER_CHANNEL, None),
    "modelopt-block": formats.fp8((128, 128), "dynamic"),
    "w4a16": formats.packed_integers(4, GROUP, True, False),
    "w4a16-asymmetric": formats.packed_integers(4, GROUP, False, False),
    "w4a16-reordered": formats.packed_integers(4, GROUP, True, True),
    "w8a16": formats.packed_integers(8, ALL, True, False),
    "w8a8-static": formats.int8(PER_TENSOR, True),
    "mxfp4": formats.mxfp4("weight_packed"),
    "awq": formats.awq(GROUP),
    "gptq": formats.gptq(4, GROUP, True, False, 1),
    "gptq-asymmetric": formats.gptq(4, GROUP, False, False, 1),
    "gptq-v2-channel": formats.gptq(4, ALL, False, False, 2),
    "gptq-reordered": formats.gptq(4, GROUP, True, True, 1),
    "gptq-order-unstated": formats.gptq(4, GROUP, True, False, 1),
    "gptq-8": formats.gptq(8, GROUP, False, False, 1),
}
ON_HOST = Packing("cpu", torch.float32)


def whole(length):
    return Span(0, length, length)


def load(scheme, matrices, shares, packing, rng=random):
    """`matrices` holds the tensors of each projection. They arrive in any order."""
    projections = [Projection(f"layer{index}", share) for index, share in enumerate(shares)]
    incoming = IncomingMatrix(LAYOUTS[scheme], projections, packing)
    arrivals = [(index, *item) for index, tensors in enumerate(matrices) for item in tensors.items()]
    for arrival in rng.sample(arrivals, len(arrivals)):
        incoming.add(*arrival)
    packed = incoming.take()
    assert not any(projection.tensors for projection in projections)  # the host has let go
    return packed


def random_case(scheme, seed):
    """Tensors, shares, and the weight that this rank should end up with."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ranks = rng.choice([1, 2, 4])
    rank = rng.randrange(ranks)
    unit = 128 if scheme == "modelopt-block" else BLOCK
    splits_rows = rng.random() < 0.5
    width = 2 * unit + 8 * (ranks == 1 and "fp8" in scheme)  # FP8's last block may be short
    columns = Span.of_rank(width, width * (1 if splits_rows else ranks), rank, ranks)
    matrices = []
    shares = []
    twins = []
    for _ in range(rng.randint(1, 3)):
        length = unit * rng.randint(1, 2) + 8 * (not splits_rows)
        rows = Span.of_rank(length, length * (ranks if splits_rows else 1), rank, ranks)
        tensors, twin = SCHEMES[scheme].write(uneven(torch.randn(rows.whole, columns.whole)))
        matrices.append(tensors)
        shares.append(Share(rows, columns))
        twins.append(twin[rows.entries(1), columns.entries(1)])
    return matrices, shares, torch.cat(twins)


@pytest.mark.parametrize("scheme", LAYOUTS)
def test_dequantizing_at_load_gives_the_librarys_weights(scheme):
    for seed in range(12):
        matrices, shares, twin = random_case(scheme, seed)
        torch.testing.assert_close(load(scheme, matrices, shares, ON_HOST, random.Random(seed)), twin)


@pytest.fixture(params=[None] if REAL_CARD else ["GAUDI2", "GAUDI3"])
def on_card(request, card, monkeypatch):
    if request.param:
        monkeypatch.setenv("STANDIN_GENERATION", request.param)
    return Packing("hpu", torch.float32, True, fp8_limit(largest_fp8(card.hpu.get_device_name())))


def weight_of(matrix, columns):
    """As its products show it. Rows of the identity lose nothing to FP8 at a scale of their own."""
    if isinstance(matrix, Fp8Matrix):
        matrix = replace(matrix, input_scale=None)
    return matrix.linear(torch.eye(columns).to("hpu")).cpu().T


@pytest.mark.parametrize("kernels", [False, True], ids=["plain torch", "kernels"])
@pytest.mark.parametrize("scheme", LAYOUTS)
def test_packed_weights_are_the_same_on_both_generations(on_card, scheme, kernels):
    packing = replace(on_card, fp8_kernel=kernels, int4_kernel=kernels, round_blocks_again=False)
    for seed in range(6):
        matrices, shares, twin = random_case(scheme, seed)
        packed = load(scheme, matrices, shares, packing)
        assert packed.codes.nbytes == twin.numel() * LAYOUTS[scheme].bits // 8
        least_step = float(twin.abs().max()) / 448 * 2**-9  # halving for Gaudi 2 may lose the last bit of tiny codes
        torch.testing.assert_close(weight_of(packed, twin.shape[1]), twin, rtol=1e-5, atol=2 * least_step)


def test_rounding_blocks_again_costs_half_a_step_of_fp8_at_most(on_card):
    for seed in range(6):
        matrices, shares, twin = random_case("fp8-block", seed)
        packed = load("fp8-block", matrices, shares, replace(on_card, fp8_kernel=True, round_blocks_again=True))
        assert isinstance(packed, Fp8Matrix)
        weight = weight_of(packed, twin.shape[1])
        torch.testing.assert_close(weight, twin, rtol=2**-4, atol=float(twin.abs().max()) / 448 * 2**-9)
        assert torch.isclose(weight, twin).float().mean() > 0.1  # each row's greatest block keeps its bits


def test_a_static_scale_saturates_where_the_checkpoint_says(on_card):
    tensors = {"weight": torch.eye(16).to(FP8), "weight_scale": torch.tensor(1.0)}
    matrices = [{**tensors, "input_scale": torch.tensor(scale / 448)} for scale in (1.0, 7.0)]
    packed = load("fp8-static", matrices, [Share(whole(16), whole(16))] * 2, replace(on_card, fp8_kernel=True))
    output = packed.linear(torch.tensor([[0.5, 7.0, -7.0, 1e9] * 4]).to("hpu")).cpu()[0]
    assert output[:3].tolist() == pytest.approx([0.5, 7, -7])
    assert 7 <= output[3] <= 7.5  # Gaudi 2 has a little more room


def test_a_dynamic_scale_is_each_tokens_own(on_card):
    matrices, shares, twin = random_case("fp8-channel", 0)
    packed = load("fp8-channel", matrices, shares, replace(on_card, fp8_kernel=True))
    x = torch.randn(4, twin.shape[1])
    alone = packed.linear(x.to("hpu")).cpu()
    for neighbour in (0.0, 1e30, torch.inf, torch.nan):
        x[0] = neighbour
        together = packed.linear(x.to("hpu")).cpu()
        assert torch.equal(together[1:], alone[1:])
        assert neighbour or not together[0].any()


@pytest.mark.parametrize(("rows", "columns"), [(6, 32), (16, 40)])
def test_four_bits_of_sizes_that_fill_no_word_or_group(on_card, rows, columns):
    tensors, twin = SCHEMES["w4a16-asymmetric"].write(torch.randn(rows, 48))
    tensors["weight_packed"] = tensors["weight_packed"][:, : columns // 8]
    for name in ("weight_scale", "weight_zero_point"):
        tensors[name] = tensors[name][:, : -(-columns // GROUP)]
    packed = load(
        "w4a16-asymmetric", [tensors], [Share(whole(rows), whole(columns))], replace(on_card, int4_kernel=True)
    )
    torch.testing.assert_close(weight_of(packed, columns), twin[:, :columns])


@pytest.mark.parametrize("has_index", [True, False])
def test_groups_that_are_runs_need_no_index_on_the_device(has_index):
    tensors, twin = SCHEMES["gptq-8"].write(torch.randn(16, 64))
    if not has_index:
        del tensors["g_idx"]
    packed = load("gptq-8", [tensors], [Share(whole(16), Span(32, 32, 64))], replace(ON_HOST, stays_packed=True))
    assert packed.groups is None
    torch.testing.assert_close(packed.widened(torch.float32), twin[:, 32:])


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


@pytest.mark.parametrize(
    ("scheme", "spoil", "message"),
    [
        ("fp8-static", without("weight_scale"), "lacks weight_scale of layer1"),
        ("fp8-static", without("input_scale"), "lacks input_scale of layer1"),
        ("fp8-static", without("weight"), "lacks weight of layer1"),
        ("awq", without("qzeros"), "lacks qzeros of layer1"),
        ("gptq-reordered", without("g_idx"), "lacks g_idx of layer1"),
        ("fp8-block", changed("weight_scale_inv", lambda x: x / 0), "weight_scale_inv of layer1 is not finite"),
        ("gptq", changed("scales", lambda x: x * torch.nan), "scales of layer1 is not finite"),
        ("fp8-static", changed("weight_scale", lambda x: x * 0), "scales of layer1 are all 0"),
        ("fp8-static", changed("input_scale", lambda x: x / 0), "input_scale of layer1 is not finite and above 0"),
        ("fp8-static", changed("weight", lambda x: x.bfloat16()), "layer1 has weight_scale, but unquantized weights"),
        ("fp8-static", changed("weight", lambda x: x.float().to(torch.float8_e5m2)), "is of torch.float8_e5m2"),
        ("w8a8-static", changed("weight", lambda x: x.float().to(FP8)), "is of torch.float8_e4m3fn"),
        ("w4a16", changed("weight_scale", lambda x: x[:, :1]), r"layer1.weight_scale has the shape \[32, 1\]"),
        ("gptq-reordered", changed("g_idx", lambda x: x + 1), "names groups that have no scale"),
        ("gptq-reordered", changed("g_idx", lambda x: x.flip(0)), "their g_idx differ"),
        ("gptq", changed("g_idx", lambda x: x.flip(0)), "their g_idx differ"),
        ("gptq", changed("qzeros", lambda x: x + torch.arange(len(x)).int()[:, None]), 'Set "sym" to false'),
    ],
)
def test_a_broken_checkpoint_is_refused_by_name(scheme, spoil, message):
    matrices = [SCHEMES[scheme].write(torch.randn(32, 64))[0] for _ in range(2)]
    spoil(matrices[1])
    for seed in range(4):
        with pytest.raises(StartupError, match=message):
            load(scheme, matrices, [Share(whole(32), whole(64))] * 2, ON_HOST, random.Random(seed))


def test_an_input_scale_of_zero_is_refused_only_if_no_neighbour_has_one():
    (good, twin), (uncalibrated, _) = (SCHEMES["fp8-static"].write(torch.randn(16, 16)) for _ in range(2))
    uncalibrated["input_scale"] = torch.tensor(0.0)
    share = Share(whole(16), whole(16))
    torch.testing.assert_close(load("fp8-static", [good, uncalibrated], [share] * 2, ON_HOST)[:16], twin)
    with pytest.raises(StartupError, match="input_scale of layer0 is not finite and above 0"):
        load("fp8-static", [uncalibrated], [share], ON_HOST)


@pytest.mark.parametrize(
    ("scheme", "rows", "columns", "cut"),
    [
        ("fp8-block", Span(25, 25, 50), whole(40), "25 of its 50 outputs"),
        ("fp8-block", whole(40), Span(0, 25, 50), "25 of its 50 inputs"),
        ("awq", Span(0, 12, 24), whole(32), "qweight has blocks of 8"),
        ("gptq", whole(32), Span(0, 24, 48), "scales has blocks of 16"),
    ],
)
def test_a_split_that_cuts_a_block_is_refused(scheme, rows, columns, cut):
    with pytest.raises(StartupError, match=f"block of layer: .*{cut}.* Lower it."):
        in_whole_blocks("layer", LAYOUTS[scheme], [Share(rows, columns)], "Lower it.")


@pytest.mark.parametrize("seed", range(20))
def test_each_part_of_a_cut_fp8_block_keeps_its_scale(seed):
    rng = random.Random(seed)
    ranks = rng.choice([2, 3, 8])
    length = rng.choice([8, 12, 24, 34])
    spans = (Span.of_rank(length, length * ranks, rng.randrange(ranks), ranks), whole(rng.choice([32, 40, 41])))
    share = Share(*rng.sample(spans, 2))
    tensors, twin = SCHEMES["fp8-block"].write(uneven(torch.randn(share.rows.whole, share.columns.whole)))
    layout = in_whole_blocks("layer", LAYOUTS["fp8-block"], [share], "")
    incoming = IncomingMatrix(layout, [Projection("layer", share)], ON_HOST)
    for name, tensor in tensors.items():
        incoming.add(0, name, tensor)
    torch.testing.assert_close(incoming.take(), twin[share.rows.entries(1), share.columns.entries(1)])
