"""The FP8 cache through the engine, against transformers with its keys and values rounded in the same way."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, needs_standin
from tests.support.models import Judge, tiny
from tests.support.offline import EAGER, answer_in_batches, assert_answers, assert_rounds_like, open_llm
from tests.support.processes import Child, isolated
from tests.support.quantized import quantized, rewritten
from tests.support.schemes import SCHEMES

slow = pytest.mark.slow
# By layer, for keys and for values, by head. They are so tight that many entries saturate, which shows a wrong one.
SCALES = torch.tensor([[[1.0, 2.0], [1.5, 0.7]], [[2.5, 1.2], [0.5, 1.0]]]) / 448
ONES = torch.ones(2, 2, 1)


def with_rounded_cache(judge, scales):
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask
    from transformers.models.llama.modeling_llama import eager_attention_forward

    def attend(layer, query, key, value, *others, **options):
        stored = []
        for x, scale in zip((key, value), scales[layer.layer_idx, :, :, None, None], strict=True):
            stored.append((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
        return eager_attention_forward(layer, query, *stored, *others, **options)

    AttentionInterface.register("rounded_cache", attend)
    AttentionMaskInterface.register("rounded_cache", eager_mask)
    model = copy.deepcopy(judge.model)
    model.set_attn_implementation("rounded_cache")
    return Judge(model)


def assert_rounded_alike(judge, scales, answers, share=0.2):
    """A number on the edge between two codes may go either way, so this allows a fifth of what rounding changes."""
    rounded = with_rounded_cache(judge, scales)
    ours = []
    change = []
    for tokens, output, logprobs in answers:
        expected = np.array(rounded.logprobs(tokens, output)[len(tokens) - 1 :])
        ours += list(abs(logprobs - expected))
        change += list(abs(judge.logprobs(tokens, output)[len(tokens) - 1 :] - expected))
    assert np.mean(ours) < share * np.mean(change)


def with_scales(folder, scales, pattern="self_attn.{}_scale", **config):
    def add(tensors):
        for layer, pair in enumerate(scales):
            for letter, scale in zip("kv", pair, strict=True):
                name = f"model.layers.{layer}.{pattern.format(letter)}"
                tensors[name] = scale[:, None, None] if len(scale) > 1 else scale[0]

    return rewritten(folder, add, **config)


def asking_for_fp8(scales, strategy):
    folder, twin = quantized("llama", "w8a16")
    cache = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False}
    return with_scales(folder, scales, quantization_config={**SCHEMES["w8a16"].config, "kv_cache_scheme": cache}), twin


@pytest.mark.parametrize("name", ["fp8_inc", pytest.param("fp8", marks=slow), pytest.param("fp8_e4m3", marks=slow)])
def test_a_plain_checkpoint_has_scales_of_one(device_type, name):
    folder, judge = tiny("llama")
    env = {**EAGER["env"], "VLLM_GAUDI_FP8_ATTENTION": "0"}
    session = isolated(device_type, answer_in_batches, folder, kv_cache_dtype=name, **{**EAGER, "env": env})
    assert_rounded_alike(judge, ONES, session.answers)


@needs_standin
def test_multiplying_in_fp8_changes_less_than_storing_in_it():
    folder, judge = tiny("llama")
    session = isolated("hpu", answer_in_batches, folder, kv_cache_dtype="fp8", **EAGER)
    assert_rounded_alike(judge, ONES, session.answers, share=1)


@needs_standin
@pytest.mark.parametrize("generation", ["GAUDI2", pytest.param("GAUDI3", marks=slow)])
def test_a_checkpoint_that_asks_for_it_compiled(generation):
    folder, twin = asking_for_fp8(SCALES, "attn_head")
    session = isolated("hpu", answer_in_batches, folder, env={"STANDIN_GENERATION": generation})
    assert_rounded_alike(twin, SCALES, session.answers)
    session.assert_served_compiled()


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_takes_its_own_heads_scales(device_type, ranks):
    folder, twin = asking_for_fp8(SCALES, "attn_head")
    session = isolated(device_type, answer_in_batches, folder, tensor_parallel_size=ranks)
    assert_rounded_alike(twin, SCALES, session.answers)
    session.assert_served_compiled()


def test_modelopt_asks_for_it_in_its_own_file():
    source, twin = quantized("llama", "modelopt-static")
    folder = with_scales(source, SCALES[..., :1], "self_attn.{0}_proj.{0}_scale")
    config = copy.deepcopy(SCHEMES["modelopt-static"].config)
    config["quantization"]["kv_cache_quant_algo"] = "FP8"
    Path(folder, "hf_quant_config.json").write_text(json.dumps(config))
    env = {"VLLM_SKIP_WARMUP": "1", "VLLM_GAUDI_DEQUANTIZE": "1"}
    session = isolated(DEVICES[0], answer_in_batches, folder, enforce_eager=True, env=env)
    assert_rounded_alike(twin, SCALES[..., :1], session.answers)


@slow
def test_the_flag_wins_over_the_checkpoint(device_type):
    folder, twin = asking_for_fp8(SCALES[..., :1], "tensor")
    options = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16", **EAGER}
    assert_rounds_like(
        twin, twin.in_dtype("bfloat16"), isolated(device_type, answer_in_batches, folder, **options).answers
    )


def test_in_bfloat16(device_type):
    folder, judge = tiny("llama")
    session = isolated(device_type, answer_in_batches, folder, dtype="bfloat16", kv_cache_dtype="fp8", **EAGER)
    assert_rounds_like(judge, with_rounded_cache(judge, ONES), session.answers)
    with pytest.raises(AssertionError):
        assert_answers(judge, session.answers)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (SCALES[:1], "lacks the k_scale of model.layers.1.self_attn.attn"),
        pytest.param(SCALES * torch.nan, "k_scale of model.layers.0.self_attn.attn is not finite", marks=slow),
        pytest.param(SCALES.repeat(1, 1, 2), "has 4 of k_scale, not one for each key head", marks=slow),
    ],
)
def test_a_missing_or_broken_scale_is_refused(scales, message):
    with Child(DEVICES[0], open_llm, asking_for_fp8(scales, "attn_head")[0], enforce_eager=True) as child:
        child.process.join(200)
        assert message in child.log
