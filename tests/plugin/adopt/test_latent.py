"""The latent cache, against transformers. test_models.py and test_many_ranks.py run it too."""

import copy

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES
from tests.support.models import Judge, tiny
from tests.support.offline import (
    EAGER,
    answer_in_batches,
    assert_answers,
    assert_rounds_like,
    generate,
    open_llm,
    worker_of,
)
from tests.support.processes import isolated
from tests.support.quantized import FEW_EXPERTS, RoundingJudge, quantized, rewritten
from tests.support.server import prompt

CACHE_BYTES = 1 << 20
LAYERS = 2
BLOCK_SIZE = 16
LATENT = 32 + 8
EXPANDED = 2 * 4 * (16 + 8)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def with_prefix_hits(folder, **options):
    from vllm import SamplingParams

    llm = open_llm(folder, enforce_eager=True, kv_cache_memory_bytes=CACHE_BYTES, **options)
    answers = generate(llm, [prompt(100), prompt(3)], logprobs=0)
    answers += generate(llm, [[*prompt(100)[:length], 7] for length in (20, 64, 99)], logprobs=0)
    (again,) = llm.generate({"prompt_token_ids": prompt(100)}, SamplingParams(max_tokens=1), use_tqdm=False)
    assert again.num_cached_tokens == 96
    llm.collective_rpc("compiled")

    worker = worker_of(llm)
    held = sum(tensor.nbytes for layer in worker.runner.cache.layers for tensor in layer.cache.tensors())
    assert 0.97 * CACHE_BYTES < held <= CACHE_BYTES
    return answers, worker.cache_config.num_gpu_blocks


def served(device_type, changes, env=None, **options):
    folder, judge = tiny("deepseek_v3", **FEW_EXPERTS, **changes)
    return judge, *isolated(
        device_type, with_prefix_hits, folder, env={"VLLM_SKIP_WARMUP": "1", **(env or {})}, **options
    )


@pytest.mark.parametrize(("disabled", "width"), [("0", LATENT), ("1", EXPANDED)])
def test_it_keeps_the_latent_unless_told_not_to(device_type, disabled, width):
    judge, answers, blocks = served(
        device_type, {"rope_parameters": tuple(YARN.items())}, {"VLLM_MLA_DISABLE": disabled}
    )
    assert_answers(judge, answers)
    assert blocks == CACHE_BYTES // (LAYERS * BLOCK_SIZE * width * 4)


def test_in_fp8(device_type):
    """Rounding the latent is part of what the judge does to the input of each projection."""
    judge, answers, blocks = served(device_type, {"q_lora_rank": None}, kv_cache_dtype="fp8")
    assert_rounds_like(judge, RoundingJudge(judge), answers)
    assert blocks == CACHE_BYTES // (LAYERS * BLOCK_SIZE * LATENT)


SCALES = (1 / 448, 1.5 / 448)  # by layer. They are so tight that many entries saturate, which shows a wrong one.


def with_rounded_latents(judge):
    """The rotary key is left alone, and the checkpoint keeps it within range."""
    model = copy.deepcopy(judge.model)
    for layer, scale in zip(model.model.layers, SCALES, strict=True):
        layer.self_attn.kv_a_layernorm.register_forward_hook(
            lambda _, __, x, scale=scale: (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        )
    return Judge(model)


@pytest.mark.parametrize("name", ["k_scale", pytest.param("k_proj.k_scale", marks=pytest.mark.slow)])
def test_in_fp8_with_the_checkpoints_scales(name):
    source, twin = quantized("deepseek_v3", "w8a16")
    twin = Judge(copy.deepcopy(twin.model))

    def change(tensors):
        for index, (layer, scale) in enumerate(zip(twin.model.model.layers, SCALES, strict=True)):
            tensors[f"model.layers.{index}.self_attn.{name}"] = torch.tensor(scale)
            tensors[f"model.layers.{index}.self_attn.{name.replace('k_', 'v_')}"] = torch.tensor(1.0)
            tensors[f"model.layers.{index}.self_attn.kv_a_proj_with_mqa.weight_scale"][32:] /= 16
            layer.self_attn.kv_a_proj_with_mqa.weight.data[32:] /= 16

    folder = rewritten(source, change)
    answers = isolated(DEVICES[-1], answer_in_batches, folder, kv_cache_dtype="fp8", **EAGER).answers

    def error(judge):
        errors = [abs(np.array(judge.logprobs(*each[:2])[len(each[0]) - 1 :]) - each[2]) for each in answers]
        return np.median(errors)

    assert error(with_rounded_latents(twin)) < error(twin) / 5
