"""Unmodified model classes of vLLM, against transformers."""

import pytest

from tests.support.devices import DEVICES, needs_standin
from tests.support.models import DENSE, MOE, has_residual, tiny, within_a_multimodal_model
from tests.support.offline import (
    EAGER,
    answer_in_batches,
    assert_answers,
    assert_rounds_like_transformers,
    generate,
    open_llm,
)
from tests.support.processes import Child, isolated
from tests.support.server import prompt

NO_WARMUP = {"VLLM_SKIP_WARMUP": "1"}
# Tracing takes most of a test's time. A card's graphs for these layers are traced in test_families and test_formats.
COMPILED = {"cpu": ("gemma3", "mixtral"), "hpu": ()}


@pytest.mark.parametrize("name", [name for name in (*DENSE, *MOE) if name != "llama"])
@pytest.mark.cpu_too("mixtral", "deepseek_v3")
def test_it_matches_transformers(device_type, name):
    folder, judge = tiny(name)
    compiled = name in COMPILED[device_type]
    env = {} if compiled else NO_WARMUP
    with Child(device_type, answer_in_batches, folder, enforce_eager=not compiled, env=env) as child:
        session = child.result()
        assert child.log.count("MoE gating:") == (name in MOE)
    assert_answers(judge, session.answers)
    if compiled:
        session.assert_served_compiled(wrapped=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DENSE, *MOE])
def test_every_model_compiled(device_type, name):
    folder, judge = tiny(name)
    session = isolated(device_type, answer_in_batches, folder)
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=has_residual(name))


@pytest.mark.parametrize(
    ("name", "dtype", "compiled"),
    [
        ("llama", "bfloat16", True),
        ("gemma2", "bfloat16", False),
        ("qwen3_moe", "bfloat16", False),
        pytest.param("llama", "float16", True, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "bfloat16", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.cpu_too("qwen3_moe")
def test_in_16_bits_it_is_as_near_to_float32_as_transformers_is(device_type, name, dtype, compiled):
    folder, judge = tiny(name)
    env = {} if compiled else NO_WARMUP
    session = isolated(device_type, answer_in_batches, folder, dtype=dtype, enforce_eager=not compiled, env=env)
    assert_rounds_like_transformers(judge, dtype, session.answers)
    if compiled:
        session.assert_served_compiled()


def test_a_model_in_transformers_own_code(device_type):
    """Gemma 3 has a scale of its own, and two kinds of layer and of rotary table."""
    folder, judge = tiny("gemma3")
    options = {"model_impl": "transformers", "enforce_eager": True, "env": {"VLLM_SKIP_WARMUP": "1"}}
    assert_answers(judge, isolated(device_type, answer_in_batches, folder, **options).answers)


@pytest.mark.parametrize(
    ("name", "changes", "ranks"),
    [
        ("nanochat", {}, 1),  # a soft cap
        ("youtu", {}, 1),  # latent attention
        pytest.param("youtu", {"v_head_dim": 24}, 2, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"first_k_dense_replace": 2}, 1, marks=pytest.mark.slow),
        pytest.param("gemma2", {"final_logit_softcapping": 2.0}, 2, marks=pytest.mark.slow),
        pytest.param("granite", {}, 1, marks=pytest.mark.slow),  # it divides by logits_scaling
        pytest.param("phi", {}, 1, marks=pytest.mark.slow),  # a bias
    ],
)
def test_heads_and_latents_in_transformers_own_code(name, changes, ranks):
    folder, judge = tiny(name, **changes)
    options = {"model_impl": "transformers", "tensor_parallel_size": ranks, **EAGER}
    assert_answers(judge, isolated(DEVICES[-1], answer_in_batches, folder, **options).answers)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nanochat", "youtu"])
def test_the_same_compiled(device_type, name):
    folder, judge = tiny(name)
    session = isolated(device_type, answer_in_batches, folder, model_impl="transformers")
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=0)


@needs_standin
def test_layers_of_transformers_own_code_share_their_graphs():
    folder, judge = tiny("llama", num_hidden_layers=4)
    session = isolated("hpu", answer_in_batches, folder, model_impl="transformers")
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=0)
    assert session.compiled_at_ready[0]["graphs"] <= 15


@pytest.mark.slow
def test_the_text_half_of_a_multimodal_model(device_type, tmp_path):
    within_a_multimodal_model(tiny("gemma3")[1].model).save_pretrained(tmp_path)
    options = {"language_model_only": True, "skip_tokenizer_init": True}
    session = isolated(device_type, answer_in_batches, str(tmp_path), **options)
    assert_answers(tiny("gemma3")[1], session.answers)
    session.assert_served_compiled()


def graphs_after_one_request(folder):
    llm = open_llm(folder)
    generate(llm, [[1, 2, 3]], max_tokens=2)
    return llm.collective_rpc("compiled")[0]["graphs"]


@needs_standin
@pytest.mark.slow
def test_the_graph_count_does_not_depend_on_depth():
    env = {"VLLM_SKIP_WARMUP": "1"}
    shallow, deep = (
        isolated("hpu", graphs_after_one_request, tiny("mixtral", num_hidden_layers=depth)[0], env=env)
        for depth in (2, 8)
    )
    assert shallow == deep


def first_logprobs(folder, **options):
    return generate(open_llm(folder, **options), [prompt(17)], logprobs=0)


@needs_standin
@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen2", "phi3"))])
@pytest.mark.parametrize("kernel", ["rms_norm", "rotary"])
def test_transformers_own_code_runs_on_the_fused_kernels(name, kernel):
    """With the kernel broken, the answers are wrong."""
    folder, judge = tiny(name)
    options = {"model_impl": "transformers", "enforce_eager": True, "env": {**NO_WARMUP, "STANDIN_BREAK": kernel}}
    ((tokens, output, logprobs),) = isolated("hpu", first_logprobs, folder, **options)
    assert logprobs != pytest.approx(judge.logprobs(tokens, output)[len(tokens) - 1 :], abs=1e-2)


@needs_standin
def test_every_fused_kernel_can_be_turned_off():
    kernels = ("sdpa", "rms_norm", "rotary", "moe")
    env = {"STANDIN_BREAK": " ".join(kernels), **{f"VLLM_GAUDI_FUSED_{name.upper()}": "0" for name in kernels}}
    env["VLLM_SKIP_WARMUP"] = "1"
    folder, judge = tiny("mixtral")
    assert_answers(judge, isolated("hpu", answer_in_batches, folder, env=env).answers)
