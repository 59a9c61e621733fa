"""What is not served is refused by name, with what to do."""

import re

import pytest
import torch

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import open_llm
from tests.support.processes import Child, isolated
from tests.support.quantized import quantized, rewritten
from tests.support.schemes import FP8_CHANNEL, SCHEMES, compressed, numbers

AWQ, GPTQ, FP8, W4A16 = (SCHEMES[name].config for name in ("awq", "gptq", "fp8-dynamic", "w4a16"))
INT8_TOKEN = numbers("int", 8, "token", dynamic=True)
INT8_CACHE = {"type": "int", "num_bits": 8, "strategy": "tensor", "symmetric": True}
# A checkpoint's quantization config, flags, and what the refusal must say.
CASES = [
    ({"quant_method": "quark"}, {}, "method quark. Use a checkpoint in FP8"),
    ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {}, "method modelopt_fp4"),
    ({**FP8, "fmt": "e5m2"}, {}, "FP8 weights in e5m2"),
    ({**FP8, "activation_scheme": "odd"}, {}, "fp8 config .*activation scheme odd"),
    ({**FP8, "store_dtype": "nvfp4"}, {}, "experts in nvfp4"),
    ({**SCHEMES["auto-round-gptq"].config, "bits": 2}, {}, "2 bits in the packing auto_round:auto_gptq"),
    ({**SCHEMES["auto-round-gptq"].config, "data_type": "mx_fp"}, {}, "auto-round config|data type mx_fp"),
    ({**AWQ, "version": "gemv"}, {}, "AWQ's layout gemv"),
    ({**AWQ, "zero_point": False}, {}, "AWQ without zero points"),
    ({**AWQ, "bits": 8}, {}, "awq config .*8"),
    ({**GPTQ, "bits": 3}, {}, "gptq config .*bits=3"),
    ({**GPTQ, "checkpoint_format": "marlin"}, {}, "GPTQ's layout marlin"),
    ({**GPTQ, "checkpoint_format": None, "format": "bitblas"}, {}, "GPTQ's layout bitblas"),
    ({**GPTQ, "lm_head": True}, {}, "a quantized output head"),
    ({**W4A16, "transform_config": {"config_groups": {}}}, {}, "with transforms"),
    ({**W4A16, "sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "with sparse weights"),
    ({**W4A16, "kv_cache_scheme": INT8_CACHE}, {}, "kv_cache_scheme.* --kv-cache-dtype bfloat16"),
    (compressed("pack-quantized", numbers("int", 2, "group")).config, {}, "2-bit int per group weights"),
    (compressed("pack-quantized", numbers("int", 4, "group"), INT8_TOKEN).config, {}, "8-bit int per token activ"),
    (compressed("nvfp4-pack-quantized", numbers("float", 4, "group")).config, {}, "stored as nvfp4-pack-quantized"),
    (compressed("dense", FP8_CHANNEL).config, {}, "stored as dense"),
    (None, {"quantization": "awq_hpu"}, "needs a checkpoint whose config.json names the method awq"),
    (None, {"quantization": "fp8_per_block"}, "method fp8_per_block.* --quantization fp8"),
    (FP8, {"load_format": "sharded_state"}, "--load-format sharded_state"),
    (None, {"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2: .*a KV cache in fp8_e5m2. Pass fp8 or auto"),
    (None, {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
]


def refusals(cases):
    from vllm import EngineArgs

    found = []
    for folder, options in cases:
        try:
            EngineArgs(model=folder, dtype="bfloat16", **options).create_engine_config()
            found.append("accepted")
        except Exception as error:
            found.append(f"{type(error).__name__}: {error}")
    return found


def test_configs_and_flags_are_refused_before_any_worker_starts():
    plain = tiny("llama")[0]
    cases = [(rewritten(plain, quantization_config=config) if config else plain, flags) for config, flags, _ in CASES]
    found = isolated(DEVICES[0], refusals, cases)
    pairs = zip((message for _, _, message in CASES), found, strict=True)
    assert [(message, line) for message, line in pairs if not re.match(f"(?s)Refused: .*{message}", line)] == []


def refusal(folder, **options):
    with Child(DEVICES[-1], open_llm, folder, enforce_eager=True, **options) as child:
        child.process.join(200)
        assert child.process.exitcode == 1
        return child.log


EXPERT = "model.layers.1.block_sparse_moe.experts.5.w3"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop(f"{EXPERT}.weight_scale"), f"lacks weight_scale of {EXPERT}"),
        pytest.param(
            lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight_scale"].fill_(torch.inf),
            "weight_scale of model.layers.0.self_attn.qkv_proj (part 2) is not finite",
            marks=pytest.mark.slow,
        ),
        (lambda tensors: tensors.pop("model.norm.weight"), "not initialized from checkpoint: {'model.norm.weight'}"),
    ],
)
def test_a_missing_or_infinite_tensor(spoil, message):
    assert message in refusal(rewritten(quantized("mixtral", "fp8-static")[0], spoil))


def test_a_split_that_cuts_an_experts_block():
    config = {**AWQ, "group_size": 32}
    folder = rewritten(tiny("qwen3_moe")[0], quantization_config=config)
    assert re.search(
        "would cut .* 16 of its 32 inputs.* --enable-expert-parallel", refusal(folder, tensor_parallel_size=2)
    )


@pytest.mark.parametrize(
    ("scheme", "missed"),
    [("fp8-block", "weight_scale_inv"), pytest.param("gptq", "qweight and scales", marks=pytest.mark.slow)],
)
def test_tensors_that_the_models_loader_fails_to_reorder(scheme, missed):
    assert f"self_attn.qkv_proj for this model, but not its {missed}." in refusal(quantized("llama4", scheme)[0])


def test_a_quantized_head():
    config = {
        **W4A16,
        "ignore": [],
        "config_groups": {"all": {**W4A16["config_groups"]["layers"], "targets": ["lm_head"]}},
    }
    log = refusal(rewritten(tiny("llama")[0], quantization_config=config))
    assert "does not support a quantized embedding or output head (lm_head)" in log


@pytest.mark.slow
def test_gptq_rules_that_differ_within_one_layer():
    log = refusal(rewritten(tiny("llama")[0], quantization_config={**GPTQ, "dynamic": {".*v_proj": {"bits": 8}}}))
    assert "self_attn.qkv_proj, which run as one, different schemes" in log
