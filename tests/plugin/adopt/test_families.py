"""Models with sinks, cache groups, shared caches, multi-axis positions or state, against transformers."""

import re

import pytest

from tests.support.devices import DEVICES, needs_standin
from tests.support.families import FAMILIES, RELATIVES, flags_of
from tests.support.models import has_residual, tiny
from tests.support.offline import (
    EAGER,
    answer_under_pressure,
    assert_answers,
    assert_rounds_like_transformers,
    generate,
    only_start,
    open_llm,
)
from tests.support.processes import Child, isolated
from tests.support.quantized import assert_like_twin, quantized
from tests.support.server import prompt

slow = pytest.mark.slow
COMPILED = {"cpu": ("lfm2",), "hpu": ("qwen3_5", "nemotron_h")}  # test_mxfp4 has GPT-OSS, and test_audio Gemma 4
BLOCK_BYTES = 2 * 16 * 2 * 32 * 4  # of one layer
NOT_REPLAYED = ("hunyuan",)  # its layers return a tuple within a tuple, so they go through Dynamo


def check(device_type, name, compiled, **options):
    folder, judge = tiny(name)
    options |= flags_of(name) | ({} if compiled else EAGER)
    session = isolated(device_type, answer_under_pressure, folder, **options)
    if "dtype" in options:
        assert_rounds_like_transformers(judge, options["dtype"], session.answers)
    else:
        assert_answers(judge, session.answers)
    if compiled:
        session.assert_served_compiled(wrapped=has_residual(name), replayed=name not in NOT_REPLAYED)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.cpu_too("nemotron_h", "gemma4_e4b", "gpt_oss")
def test_it_matches_transformers(device_type, name):
    check(device_type, name, compiled=name in COMPILED[device_type])


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_compiled(device_type, name):
    check(device_type, name, compiled=True)


@slow
@pytest.mark.parametrize("name", RELATIVES)
def test_other_models_of_the_same_layers(name):
    check(DEVICES[-1], name, compiled=True)


@pytest.mark.parametrize(
    "name", [name if name in ("gpt_oss", "qwen3_next") else pytest.param(name, marks=slow) for name in FAMILIES]
)
def test_in_bfloat16_it_is_as_near_to_float32_as_transformers_is(device_type, name):
    check(device_type, name, compiled=False, dtype="bfloat16")


@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [
        ("gpt_oss", False),
        ("granite4", False),  # it has fewer groups than ranks
        pytest.param("gpt_oss", True, marks=slow),
        pytest.param("nemotron_3", True, marks=slow),
        pytest.param("nemotron_3_latent", False, marks=slow),
        *(pytest.param(name, False, marks=slow) for name in ("qwen3_5", "qwen3_next", "nemotron_h", "falcon_h1")),
        *(pytest.param(name, False, marks=slow) for name in ("lfm2", "gemma4_moe", "gemma4_e4b")),
    ],
)
def test_two_ranks(name, expert_parallel):
    check(DEVICES[-1], name, compiled=False, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)


@pytest.mark.parametrize(
    ("name", "scheme", "ranks"),
    [
        ("nemotron_h", "fp8-static", 1),
        pytest.param("nemotron_h", "compressed-fp8-channel", 2, marks=slow),
        pytest.param("nemotron_3", "modelopt-static", 1, marks=slow),
        pytest.param("nemotron_3", "w4a16", 1, marks=slow),
        pytest.param("qwen3_next", "fp8-dynamic", 1, marks=slow),
        pytest.param("qwen3_5", "compressed-fp8-channel", 2, marks=slow),
    ],
)
def test_a_hybrid_with_quantized_weights(device_type, name, scheme, ranks):
    folder, twin = quantized(name, scheme)
    options = {"tensor_parallel_size": ranks, **EAGER, **flags_of(name)}
    answers = isolated(device_type, answer_under_pressure, folder, **options).answers
    assert_like_twin(twin, answers, scheme, rounds_inputs=device_type == "hpu")


def answers_on_one_prefix(folder, **options):
    """The answers, and how many tokens the last took from the cache."""
    llm = open_llm(folder, enable_prefix_caching=True, **options)
    prompts = [prompt(80) + prompt(length, "own") for length in (3, 30, 9)]
    answers = [answer for each in prompts for answer in generate(llm, [each], logprobs=0)]
    (again,) = llm.generate({"prompt_token_ids": prompts[-1]}, use_tqdm=False)
    return answers, again.num_cached_tokens


@pytest.mark.parametrize(("name", "cached"), [("gemma4", 64), pytest.param("gpt_oss", 80, marks=slow)])
def test_prefix_caching_beside_windows(name, cached):
    folder, judge = tiny(name)
    answers, hit = isolated(DEVICES[-1], answers_on_one_prefix, folder, **EAGER)
    assert_answers(judge, answers)
    assert hit >= cached


def answers_in_few_blocks(folder, **options):
    """The answers, and the most requests that ran at once."""
    llm = open_llm(folder, kv_cache_memory_bytes=49 * BLOCK_BYTES, enable_prefix_caching=False, **options)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule
    running = []

    def count_and_schedule(*arguments, **others):
        running.append(sum(request.num_output_tokens > 0 for request in scheduler.running))
        return schedule(*arguments, **others)

    scheduler.schedule = count_and_schedule
    return generate(llm, [prompt(110, seed) for seed in range(6)], logprobs=0), max(running)


def test_windows_free_their_blocks_for_other_requests(device_type):
    """Four groups that each kept 8 blocks of a request would hold one request at a time."""
    kinds = ("sliding_attention",) * 3 + ("full_attention",)
    folder, judge = tiny("gemma3", num_hidden_layers=4, layer_types=kinds)
    answers, most_running = isolated(device_type, answers_in_few_blocks, folder, **EAGER)
    assert_answers(judge, answers)
    assert most_running > 1


@needs_standin
def test_too_many_rows_of_state_are_refused_with_the_number_that_fits():
    folder, _ = tiny("granite4")
    options = {"enforce_eager": True, "max_num_batched_tokens": 512}
    options["env"] = {"STANDIN_MEMORY_GIB": "0.04", "VLLM_SKIP_WARMUP": "1"}
    with Child("hpu", open_llm, folder, max_num_seqs=512, **options) as child:
        child.process.join(200)
        advice = re.search(r"NoRoomError: Each sequence has .* Set --max-num-seqs to (\d+)", child.log)
        assert advice, child.failure
    assert 100 < int(advice[1]) < 512
    assert isolated("hpu", answers_on_one_prefix, folder, max_num_seqs=int(advice[1]), **options)[0]


@slow
def test_a_limit_on_time_steps_is_refused():
    with Child(DEVICES[0], only_start, open_llm, tiny("granite4", time_step_limit=(0.0, 0.1))[0], **EAGER) as child:
        child.assert_refused("state layers with a time_step_limit")
