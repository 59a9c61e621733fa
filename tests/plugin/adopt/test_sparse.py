"""Sparse attention, against transformers. Prompts of 300 tokens take each kind of tile, where 32 keys are chosen."""

import copy

import pytest

from tests.plugin.worker.test_drafters import check_head
from tests.support.devices import DEVICES
from tests.support.heads import head
from tests.support.models import SPARSE, Judge, tiny
from tests.support.offline import (
    EAGER,
    Session,
    answer_under_pressure,
    assert_answers,
    assert_rounds_like,
    assert_rounds_like_transformers,
    generate,
    only_start,
    open_llm,
)
from tests.support.processes import Child, isolated
from tests.support.quantized import RoundingJudge, assert_like_twin, quantized
from tests.support.server import Server, prompt
from tests.support.speculation import NGRAMS, by_model
from vllm_gaudi.plugin.compat import ON_0_26

slow = pytest.mark.slow
LONG = prompt(300)
PROMPTS = [prompt(1), LONG, prompt(25, 1), prompt(33, 2), prompt(140, 3)]


def answer(folder, **options):
    """The second round hits the prefix cache, in rows that others have used."""
    llm = open_llm(folder, max_model_len=320, **options)
    at_ready = llm.collective_rpc("compiled")
    answers = generate(llm, PROMPTS, logprobs=0)
    answers += generate(llm, [[*LONG[:length], 7] for length in (32, 100, 288)], logprobs=0)
    session = Session(answers, at_ready, llm.collective_rpc("compiled"), llm.collective_rpc("regions"))
    llm.llm_engine.engine_core.shutdown()
    return session


def test_deepseeks_matches_transformers():
    folder, judge = tiny("deepseek_v32")
    answers = isolated(DEVICES[0], answer, folder, **EAGER).answers
    assert_answers(judge, answers)
    with pytest.raises(AssertionError):  # so dense attention would not pass
        assert_answers(tiny("deepseek_v32", index_topk=320)[1], answers)


@pytest.mark.parametrize("name", ["glm5", pytest.param("deepseek_v32", marks=slow)])
def test_it_is_right_when_compiled(name):
    folder, judge = tiny(name)
    session = isolated(DEVICES[-1], answer, folder)
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=True)


@slow
@pytest.mark.parametrize(
    ("device_type", "options"),
    [
        (DEVICES[0], {}),
        (DEVICES[-1], {"env": {"VLLM_GAUDI_QUICK_WARMUP": "1"}}),
        (DEVICES[-1], {"speculative_config": NGRAMS}),
        (DEVICES[-1], {"tensor_parallel_size": 2, **EAGER}),
        (DEVICES[0], {"pipeline_parallel_size": 2, **EAGER}),
    ],
    ids=["compiled on the CPU", "quick warm-up", "n-grams", "two ranks", "pipeline"],
)
def test_beside_other_options(device_type, options):
    folder, judge = tiny("glm5")
    session = isolated(device_type, answer, folder, **options)
    assert_answers(judge, session.answers)
    assert options.get("enforce_eager") or session.compiled_at_end == session.compiled_at_ready


def test_mtp_drafts_as_a_plain_loop_does():
    check_head(DEVICES[0], "sparse", **EAGER)


@slow
def test_compiled_mtp_under_the_delay_and_preemption():
    own = head("sparse")
    session = isolated(DEVICES[-1], answer_under_pressure, own.folder, speculative_config=own.asked)
    assert_answers(own.judge, session.answers)
    session.assert_served_compiled()


@slow
@pytest.mark.parametrize("name", SPARSE)
def test_in_bfloat16(device_type, name):
    folder, judge = tiny(name)
    answers = isolated(device_type, answer, folder, dtype="bfloat16", **EAGER).answers
    assert_rounds_like_transformers(judge, "bfloat16", answers)


@slow
def test_with_an_fp8_cache(device_type):
    folder, judge = tiny("glm5")
    answers = isolated(device_type, answer, folder, kv_cache_dtype="fp8", **EAGER).answers
    assert_rounds_like(judge, RoundingJudge(judge), answers)


@slow
def test_in_block_fp8(device_type):
    folder, twin = quantized("deepseek_v32", "fp8-block")
    if ON_0_26:  # whose loader widens these to bfloat16, whatever the model's dtype
        twin = Judge(copy.deepcopy(twin.model))
        for weight in (layer.self_attn.indexer.wk.weight for layer in twin.model.model.layers):
            weight.data = weight.data.bfloat16().float()
    answers = isolated(device_type, answer, folder, **EAGER).answers
    assert_like_twin(twin, answers, "fp8-block", rounds_inputs=device_type == "hpu")


@slow
def test_a_drafter_with_dense_attention_is_refused():
    options = {"speculative_config": by_model(tiny("llama")[0]), **EAGER}
    with Child(DEVICES[0], only_start, open_llm, tiny("glm5")[0], **options) as child:
        child.assert_refused("sparse attention beside attention of another form")


@slow
def test_a_stage_that_begins_without_an_indexer_is_refused():
    env = {"VLLM_PP_LAYER_PARTITION": "1,2"}
    with Server(DEVICES[0], "--pipeline-parallel-size 2", "glm5", env=env, wait=False) as server:
        server.child.process.join(200)
        assert server.child.process.exitcode == 1
        assert "Set VLLM_PP_LAYER_PARTITION" in server.child.log
