"""A layer whose queries and keys share a large bias, as the first of Qwen2.5-7B does, in bfloat16."""

import functools

import pytest
import torch

from tests.support.devices import needs_standin
from tests.support.models import Judge, tiny
from tests.support.offline import EAGER, assert_rounds_like_transformers, generate, open_llm, worker_of
from tests.support.processes import isolated
from tests.support.quantized import rewritten

slow = pytest.mark.slow
CHANNEL = 15  # of the first head, whose pair turns most slowly


@functools.cache
def with_large_biases():
    """Only the first head has them, so of two ranks only the first sees them."""
    from transformers import AutoModelForCausalLM

    def enlarge(tensors):
        for projection, bias in (("q_proj", 66), ("k_proj", 170)):
            for channel, value in ((CHANNEL, bias), (CHANNEL + 16, 0)):
                tensors[f"model.layers.0.self_attn.{projection}.weight"][channel] = 0
                tensors[f"model.layers.0.self_attn.{projection}.bias"][channel] = value
        for channel in (CHANNEL + 32, CHANNEL + 48):  # the other query head that reads those keys
            tensors["model.layers.0.self_attn.q_proj.weight"][channel] = 0

    rope = {"rope_type": "default", "rope_theta": 1e6}
    folder = rewritten(tiny("qwen2")[0], enlarge, rope_parameters=rope)
    return folder, Judge(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa"))


def marks_of(worker):
    return [layer.spec.rule.large_scores for layer in worker.runner.cache.layers]


def answers_and_marks(folder, **options):
    llm = open_llm(folder, dtype="bfloat16", **options)
    at_ready = llm.collective_rpc("compiled")
    answers = generate(llm, logprobs=0)
    assert options.get("enforce_eager") or llm.collective_rpc("compiled") == at_ready
    return answers, llm.collective_rpc(marks_of)


def test_decoding_is_as_near_float32_as_transformers_is(device_type):
    folder, judge = with_large_biases()
    answers, marks = isolated(device_type, answers_and_marks, folder, **EAGER)
    assert_rounds_like_transformers(judge, "bfloat16", answers)
    assert marks == [[device_type == "hpu", False]]


@slow
@needs_standin
@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}, {"model_impl": "transformers"}], ids=str)
def test_compiled(options):
    folder, judge = with_large_biases()
    answers, marks = isolated("hpu", answers_and_marks, folder, **options)
    assert_rounds_like_transformers(judge, "bfloat16", answers)
    assert marks == [[True, False]] * options.get("tensor_parallel_size", 1)


@slow
@needs_standin
def test_the_setting_marks_every_layer():
    env = {"VLLM_GAUDI_SOFTMAX": "fp32", "VLLM_SKIP_WARMUP": "1"}
    assert isolated("hpu", answers_and_marks, tiny("llama")[0], enforce_eager=True, env=env)[1] == [[True, True]]


def answers_and_cache_types(folder, **options):
    llm = open_llm(folder, kv_cache_dtype="fp8", **options)
    layers = worker_of(llm).runner.cache.layers
    return generate(llm, logprobs=0), [layer.cache.keys.dtype for layer in layers]


@pytest.mark.cpu_too("float32")
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=slow)])
def test_their_keys_stay_out_of_an_fp8_cache(device_type, dtype):
    folder, judge = with_large_biases()
    answers, cache_types = isolated(device_type, answers_and_cache_types, folder, dtype=dtype, **EAGER)
    errors = [
        abs(ours - exact)
        for tokens, output, logprobs in answers
        for ours, exact in zip(logprobs, judge.logprobs(tokens, output)[len(tokens) - 1 :], strict=True)
    ]
    assert sum(errors) / len(errors) < 0.1
    assert cache_types == [getattr(torch, dtype), torch.float8_e4m3fn]
