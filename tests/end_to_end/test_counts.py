"""The benchmarks' deterministic counts, on thin layers: those change the arithmetic and none of these figures."""

import numpy as np
import pytest

from tests.support.devices import needs_standin
from tests.support.planner import planner, recipes_of
from tests.support.processes import isolated
from vllm_gaudi.runner.warmup import every_shape
from vllm_gaudi.step.buckets import Limits, round_up

slow = pytest.mark.slow


def traffic():
    from benchmarks import counts

    return counts.traffic("qwen3_moe", seed=1, thin=True)


@needs_standin
def test_compiles_launches_and_copies():
    result = isolated("hpu", traffic, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    step = result["decode_step"]
    assert result["graphs_at_ready"] <= 22
    assert result["shapes_at_ready"] <= 195
    assert result["ops_at_ready"] <= 5000
    assert (result["graphs_after_ready"], result["shapes_after_ready"]) == (0, 0)
    assert (step["launches"], step["uploads"], step["reads"], step["stalls"]) == (7 + 4, 1, 1, 0)  # and each's experts


def decode_step(model):
    from benchmarks.standin import THIN, Engine

    engine = Engine(model, THIN)
    return engine.decode_cost([engine.tokens(140) for _ in range(4)], steps=3)


@needs_standin
@pytest.mark.parametrize("model", ["llama", *(pytest.param(name, marks=slow) for name in ("qwen2", "phi3"))])
def test_models_that_may_run_in_transformers_code_take_as_few_launches(model):
    step = isolated("hpu", decode_step, model, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SKIP_WARMUP": "1"})
    assert (step["launches"], step["uploads"], step["reads"], step["stalls"]) == (7, 1, 1, 0)


def launches_beside_a_decode():
    from benchmarks.standin import THIN, Engine

    engine = Engine("llama", THIN, max_model_len=4096, max_num_batched_tokens=2049)
    engine.add(engine.tokens(8), 20)
    for _ in range(3):
        engine.step()
    engine.add(engine.tokens(2048), 1)
    return engine.step()["launches"]


@needs_standin
@slow
def test_a_long_prompt_beside_a_decode_takes_three_launches_a_layer():
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SKIP_WARMUP": "1"}
    assert isolated("hpu", launches_beside_a_decode, env=env) == 3 + 3 * 4


def ratio(name, *arguments):
    from benchmarks import ratios

    return getattr(ratios, name)(1, *arguments)


@needs_standin
@slow
@pytest.mark.parametrize(
    ("call", "most"),
    [
        (["experts"], {"work": 1.4}),
        (["decode"], {"heavy_passes": 1.9}),
        (["decode", "fp8"], {"heavy_passes": 2.2, "all_passes": 2.5}),
        (["shared"], {"heavy_passes": 7}),
        (["latent"], {"work": 1.7}),
        (["adapters"], {"layers": 4.5, "with_tables": 6}),
    ],
    ids=["experts", "decode", "decode in FP8", "shared", "latent", "adapters"],
)
def test_ratios_to_the_least_work(call, most):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SKIP_WARMUP": "1", "STANDIN_MEMORY_GIB": "8"}
    result = isolated("hpu", ratio, *call, env={**env, "VLLM_GAUDI_VERIFY_REPLAY": "0"})
    assert {name: result[name] for name in most if not 1 <= result[name] <= most[name]} == {}


def with_feature(name, *arguments):
    from benchmarks import features

    return getattr(features, name)(*arguments)


@needs_standin
@slow
@pytest.mark.parametrize(("call", "launches"), [(["lora"], 7), (["speculation", "ngram_gpu"], 10)])
def test_the_same_with_a_feature(call, launches):
    result = isolated("hpu", with_feature, *call, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    step = result["decode_step"]
    assert result["ops_at_ready"] <= 1.5 * 3869  # of the thin Llama without it
    assert (result["graphs_after_ready"], result["shapes_after_ready"]) == (0, 0)
    assert (step["launches"], step["uploads"], step["reads"], step["stalls"]) == (launches, 1, 1, 0)


def test_production_limits_need_few_shapes_and_little_padding_on_a_card_of_any_size():
    runner = planner(Limits(8192, 256, 32768, 128, gather_blocks=10**9, fewest_rows=8, fewest_tokens=64))
    graphs = {"mixed step": 4, "sampler": 5 + 2}  # with the two graphs around a decode step's layers
    shapes = sum(graphs.get(recipe.family, 1) for recipe in recipes_of(every_shape(runner)))
    assert shapes <= 460  # loading and measuring add about 30
    sizes = np.arange(128, 8193)
    assert sum(round_up(runner.buckets.tokens, size) for size in sizes) / sizes.sum() < 1.09


def measure(name, *arguments):
    from benchmarks import traffic

    return getattr(traffic, name)(*arguments)


@needs_standin
@pytest.mark.parametrize(
    ("call", "most"),
    [
        pytest.param(
            ["long_prompt"], {"launches_per_layer": 16, "heavy_bytes_per_pair": 2.9, "bytes_per_pair": 10}, marks=slow
        ),
        (["sampling"], {"greedy_step": 17, "top_p_extra": 30, "penalty_extra": 40}),
        pytest.param(["history", 256], {"whole_step": 2.3}, marks=slow),
    ],
    ids=["long prompt", "sampling", "window"],
)
def test_bytes_moved(call, most):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_SKIP_WARMUP": "1", "STANDIN_MEMORY_GIB": "8"}
    result = isolated("hpu", measure, *call, env=env)
    assert {name: result[name] for name in most if result[name] > most[name]} == {}
