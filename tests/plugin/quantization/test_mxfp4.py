"""GPT-OSS with MXFP4 experts, against its twin that transformers has decoded."""

import pytest
import torch

from tests.support.devices import DEVICES, needs_standin
from tests.support.offline import answer_under_pressure, assert_answers, assert_rounds_like_transformers, open_llm
from tests.support.processes import Child, isolated
from tests.support.quantized import mxfp4, rewritten

slow = pytest.mark.slow
SCALES = "model.layers.1.mlp.experts.down_proj_scales"


def answers(device_type, env=None, **options):
    env = {"VLLM_SKIP_WARMUP": "1", **(env or {})}
    return isolated(device_type, answer_under_pressure, mxfp4()[0], enforce_eager=True, env=env, **options).answers


def assert_like_twin(device_type, found):
    """A card's kernel works in bfloat16, whatever the model's dtype."""
    if device_type == "cpu":
        assert_answers(mxfp4()[1], found)
    else:
        assert_rounds_like_transformers(mxfp4()[1], "bfloat16", found)


@pytest.mark.cpu_too
def test_it_matches_its_twin(device_type):
    assert_like_twin(device_type, answers(device_type))


@slow
def test_in_float16(device_type):
    assert_rounds_like_transformers(mxfp4()[1], "bfloat16", answers(device_type, dtype="float16"))


@slow
@needs_standin
def test_with_enforce_eager_only_the_kernel_is_compiled_and_only_before_ready():
    session = isolated("hpu", answer_under_pressure, mxfp4()[0], enforce_eager=True)
    assert session.compiled_at_end == session.compiled_at_ready
    assert session.compiled_at_ready[0]["graphs"] == 1


@slow
@needs_standin
def test_widened_on_gaudi_2_it_avoids_the_kernel_that_faults_that_card():
    assert_answers(mxfp4()[1], answers("hpu", {"STANDIN_GENERATION": "GAUDI2", "VLLM_GAUDI_FUSED_MXFP4_MOE": "0"}))


@needs_standin
@pytest.mark.parametrize("kernel", [pytest.param("1", marks=slow), "0"])
def test_compiled_in_bfloat16_with_the_kernel_and_without(kernel):
    folder, twin = mxfp4()
    env = {"VLLM_GAUDI_FUSED_MXFP4_MOE": kernel, "STANDIN_BREAK": "clamped_moe" if kernel == "1" else "mxfp4_moe"}
    session = isolated("hpu", answer_under_pressure, folder, dtype="bfloat16", env=env)
    assert_rounds_like_transformers(twin, "bfloat16", session.answers)
    session.assert_served_compiled()


@pytest.mark.parametrize("expert_parallel", [False, pytest.param(True, marks=slow)])
def test_two_ranks_that_share_three_groups(expert_parallel):
    assert_like_twin(DEVICES[-1], answers(DEVICES[-1], tensor_parallel_size=2, enable_expert_parallel=expert_parallel))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors[SCALES][3, 5].fill_(255), "w2_weight_scale of model.layers.1.mlp.experts is not fin"),
        (lambda tensors: tensors.pop(SCALES), "w2_weight_scale"),
        (lambda tensors: tensors.update({SCALES: tensors[SCALES].to(torch.bfloat16)}), "not MXFP4"),
        (lambda tensors: tensors.update({SCALES: tensors[SCALES][..., :1]}), "do not fit"),
    ],
    ids=["not finite", "missing", "of another type", "of another shape"],
)
def test_a_broken_scale_is_refused(change, message):
    with Child(DEVICES[-1], open_llm, rewritten(mxfp4()[0], change), enforce_eager=True) as child:
        child.process.join(200)
        assert child.process.exitcode == 1
        assert message in child.failure
