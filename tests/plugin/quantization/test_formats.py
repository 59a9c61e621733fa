"""Each format, through the engine, against its dequantized twin in transformers."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.devices import DEVICES, needs_standin
from tests.support.families import TOWERS, flags_of
from tests.support.models import Judge, pretrained, tiny, within_a_multimodal_model
from tests.support.offline import (
    answer_in_batches,
    assert_answers,
    assert_rounds_like_transformers,
    generate,
    open_llm,
    worker_of,
)
from tests.support.processes import isolated
from tests.support.quantized import assert_like_twin, flags_for, quantized, rewritten
from tests.support.schemes import SCHEMES

slow = pytest.mark.slow
# Mixtral has both linear layers and experts. tests/weights covers each scheme's arithmetic on each device.
USUAL = {
    "cpu": {"fp8-at-load": "llama", "compressed-fp8-block": "mixtral", "awq": "llama"},
    "hpu": {
        **dict.fromkeys(("fp8-static", "fp8-at-load", "modelopt-channel", "gptq-asymmetric", "w8a8"), "mixtral"),
        **dict.fromkeys(("compressed-fp8-channel", "modelopt-static", "w4a16-asymmetric"), "llama"),
        "gptq-order-unstated": "llama",
    },
}


def answers(folder, **options):
    llm = open_llm(folder, enforce_eager=True, **options)
    found = generate(llm, logprobs=0)
    llm.collective_rpc("compiled")
    llm.llm_engine.engine_core.shutdown()
    return found


def served(device_type, folder, env=None, **options):
    return isolated(device_type, answers, folder, env={"VLLM_SKIP_WARMUP": "1", **(env or {})}, **options)


def check(device_type, name, scheme, env=None, exact=False, **options):
    folder, twin = quantized(name, scheme)
    found = served(device_type, folder, env, **flags_for(scheme), **options)
    assert_like_twin(twin, found, scheme, rounds_inputs=device_type == "hpu" and not exact)


@pytest.mark.parametrize(
    ("device_type", "scheme", "name"), [(each, *case) for each in DEVICES for case in USUAL[each].items()]
)
@pytest.mark.cpu_too("compressed-fp8-channel", "gptq-asymmetric")
def test_usual_formats(device_type, scheme, name):
    check(device_type, name, scheme)


@slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format(device_type, name, scheme):
    check(device_type, name, scheme)


@slow
@pytest.mark.parametrize("name", ["phi3", "qwen3_moe", "gemma2"])  # Phi-3 stores q, k and v as one matrix
@pytest.mark.parametrize("scheme", ["fp8-static", "fp8-block", "awq"])
def test_other_models(device_type, name, scheme):
    check(device_type, name, scheme)


@needs_standin
@pytest.mark.parametrize(
    ("name", "scheme", "generation"),
    [
        ("deepseek_v3", "fp8-block", "GAUDI2"),
        ("mixtral", "awq", "GAUDI3"),
        pytest.param("mixtral", "fp8-static", "GAUDI2", marks=slow),
        pytest.param("mixtral", "w8a8", "GAUDI2", marks=slow),
        pytest.param("mixtral", "compressed-fp8-weights-only", "GAUDI3", marks=slow),
        pytest.param("llama", "w4a16-asymmetric", "GAUDI3", marks=slow),
    ],
)
def test_compiled(name, scheme, generation):
    folder, twin = quantized(name, scheme)
    session = isolated("hpu", answer_in_batches, folder, env={"STANDIN_GENERATION": generation})
    assert_like_twin(twin, session.answers, scheme, rounds_inputs=True)
    session.assert_served_compiled()


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("gptq", "bfloat16"), pytest.param("awq", "float16", marks=slow), pytest.param("w8a16", "bfloat16", marks=slow)],
)
def test_in_16_bits(device_type, scheme, dtype):
    folder, twin = quantized("qwen3_moe", scheme)
    assert_rounds_like_transformers(twin, dtype, served(device_type, folder, dtype=dtype))


@slow
def test_mxfp4_experts_in_an_fp8_checkpoint():
    source, twin = quantized("qwen3_moe", "mxfp4")
    plain = twin.model.state_dict()

    def keep_only_the_experts_packed(tensors):
        for key in [key for key in tensors if key.endswith("weight_packed")]:
            name = key.removesuffix("_packed")
            tensors[name] = tensors.pop(key)
            if ".experts." not in name:
                tensors[name] = plain[name]
                del tensors[f"{name}_scale"]

    config = {**SCHEMES["fp8-block"].config, "store_dtype": "mxfp4"}
    folder = rewritten(source, keep_only_the_experts_packed, quantization_config=config)
    assert_answers(twin, served(DEVICES[-1], folder))


@needs_standin
@slow
def test_mxfp4_experts_compiled_on_their_kernel():
    folder, twin = quantized("qwen3_moe", "mxfp4")
    session = isolated("hpu", answer_in_batches, folder, dtype="bfloat16", env={"STANDIN_BREAK": "moe"})
    assert_rounds_like_transformers(twin, "bfloat16", session.answers)
    session.assert_served_compiled()


@needs_standin
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=slow)])
def test_the_fp8_kernels_in_16_bits(dtype):
    check("hpu", "qwen3_moe", "fp8-at-load", dtype=dtype)


@needs_standin
@pytest.mark.parametrize(
    ("scheme", "env"),
    [
        ("fp8-block", {"VLLM_GAUDI_FUSED_FP8_BLOCK_GEMM": "0"}),
        ("fp8-static", {"VLLM_GAUDI_FUSED_FP8_GEMM": "0", "VLLM_GAUDI_FUSED_FP8_MOE": "0"}),
        pytest.param("gptq-asymmetric", {"VLLM_GAUDI_FUSED_INT4": "0"}, marks=slow),
        pytest.param("fp8-dynamic", {"VLLM_GAUDI_DEQUANTIZE": "1"}, marks=slow),
    ],
)
def test_each_way_around_the_kernels_is_exact(scheme, env):
    check("hpu", "mixtral", scheme, {"STANDIN_BREAK": "fp8_gemm fp8_moe fp8_block_gemm int4", **env}, exact=True)


@pytest.mark.parametrize(
    ("name", "scheme", "expert_parallel"),
    [
        ("deepseek_v3", "fp8-block", False),
        pytest.param("deepseek_v3", "fp8-block", True, marks=slow),
        pytest.param("mixtral", "fp8-static", True, marks=slow),
        pytest.param("mixtral", "awq", True, marks=slow),
        pytest.param("mixtral", "w4a16-reordered", False, marks=slow),
        pytest.param("phi3", "gptq-asymmetric", False, marks=slow),
        pytest.param("mixtral", "gptq-order-unstated", False, marks=slow),
    ],
)
def test_two_ranks(device_type, name, scheme, expert_parallel):
    check(device_type, name, scheme, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)


@slow
def test_four_ranks_that_cut_the_experts_fp8_blocks():
    check(DEVICES[-1], "qwen3_moe", "fp8-block", tensor_parallel_size=4)


def forms_of_blocks(folder):
    llm = open_llm(folder, enforce_eager=True, dtype="bfloat16")
    layer = worker_of(llm).model.model.layers[0]
    forms = (layer.self_attn.qkv_proj.quant_method.matrix, layer.block_sparse_moe.experts.experts)
    return generate(llm, logprobs=0), [type(form).__name__ for form in forms]


@needs_standin
@pytest.mark.parametrize(
    ("env", "forms"),
    [
        ({}, ["Fp8BlockMatrix", "BlockExperts"]),
        pytest.param({"VLLM_HPU_FORCE_CHANNEL_FP8": "1"}, ["Fp8Matrix", "Fp8Experts"], marks=slow),
        pytest.param({"VLLM_GAUDI_FUSED_FP8_BLOCK_MOE": "0"}, ["Fp8BlockMatrix", "WidenedExperts"], marks=slow),
    ],
)
def test_blocks_are_rounded_again_only_if_that_is_asked_for(env, forms):
    folder, twin = quantized("mixtral", "fp8-block")
    found, chosen = isolated("hpu", forms_of_blocks, folder, env={"VLLM_SKIP_WARMUP": "1", **env})
    assert_like_twin(twin, found, "fp8-block", rounds_inputs=True)
    assert chosen == forms


@needs_standin
@pytest.mark.parametrize(("scheme", "method"), [("awq", "awq_hpu"), pytest.param("gptq", "gptq_hpu", marks=slow)])
def test_intels_names(scheme, method):
    check("hpu", "llama", scheme, quantization=method)


@slow
def test_a_model_in_transformers_own_code(device_type):
    check(device_type, "llama", "compressed-fp8-channel", model_impl="transformers")


def swap_nibbles(words):
    return ((words & 0x0F0F0F0F) << 4) | ((words >> 4) & 0x0F0F0F0F)


@needs_standin
@pytest.mark.parametrize(
    ("scheme", "tensor", "spoil"),
    [
        ("fp8-static", "0.self_attn.v_proj.weight_scale", lambda scale: 2 * scale),
        pytest.param("fp8-block", "0.self_attn.o_proj.weight_scale_inv", lambda scales: scales.T, marks=slow),
        pytest.param("awq", "1.mlp.up_proj.qzeros", lambda words: words ^ 1, marks=slow),
        pytest.param("gptq", "1.mlp.up_proj.qweight", swap_nibbles, marks=slow),
    ],
)
def test_the_tolerance_fails_for_one_wrong_tensor(scheme, tensor, spoil):
    folder, twin = quantized("llama", scheme)
    name = f"model.layers.{tensor}"
    found = served("hpu", rewritten(folder, lambda tensors: tensors.update({name: spoil(tensors[name])})))
    with pytest.raises(AssertionError):
        assert_like_twin(twin, found, scheme, rounds_inputs=True)


@needs_standin
def test_a_layer_that_the_checkpoint_left_unquantized_without_saying_so():
    folder, twin = quantized("llama", "awq")

    def leave_plain(tensors):
        for layer in ("model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"):
            for name in ("qweight", "qzeros", "scales"):
                del tensors[f"{layer}.{name}"]
            tensors[f"{layer}.weight"] = twin.model.get_submodule(layer).weight.data.to(torch.float32)

    assert_like_twin(twin, served("hpu", rewritten(folder, leave_plain)), "awq", rounds_inputs=False)


@needs_standin
def test_experts_share_the_greatest_of_their_input_scales():
    folder, twin = quantized("mixtral", "fp8-static")

    def shrink_the_first(tensors):
        for name in filter(re.compile(r"experts\.0\.w[13]\.input_scale").search, tensors):
            tensors[name] /= 1000

    assert_like_twin(twin, served("hpu", rewritten(folder, shrink_the_first)), "fp8-static", rounds_inputs=True)


def with_rules(name, rules):
    """Attention's inputs and the last layer's MLP are in 8 bits, one matrix is in 16, and the rest is in 4."""
    from transformers import AutoModelForImageTextToText

    source, _ = tiny(name)
    twins = {}

    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"layers\.\d.*(_proj|\.w\d)\.weight", key)]:
            if "0.mlp.gate_proj" not in key:
                scheme = "gptq-8" if re.search(r"[qkv]_proj|1\.(mlp|block_sparse_moe)", key) else "gptq-asymmetric"
                written, twins[key] = SCHEMES[scheme].write(tensors.pop(key))
                tensors.update({key.removesuffix("weight") + own: tensor for own, tensor in written.items()})

    folder = rewritten(source, quantize, quantization_config={**SCHEMES["gptq-asymmetric"].config, "dynamic": rules})
    twin = rewritten(source, lambda tensors: tensors.update(twins))
    return folder, Judge(AutoModelForImageTextToText.from_pretrained(twin)) if name in TOWERS else pretrained(twin)


@pytest.mark.parametrize(
    ("name", "stack"),
    [
        ("qwen3_vl", r"model\.language_model"),
        *(pytest.param(name, "model", marks=slow) for name in ("llama", "mixtral")),
    ],
)
def test_gptq_rules_name_the_checkpoints_modules(name, stack):
    rules = {
        rf"+:{stack}\.layers\.\d+\.self_attn\.[qkv]_proj": {"bits": 8},
        rf"{stack}\.layers\.1\..*\.(gate_proj|up_proj|down_proj|w\d)$": {"bits": 8},
        r"-:.*\.0\.mlp\.gate_": {},
    }
    folder, twin = with_rules(name, rules)
    assert_answers(twin, served(DEVICES[0], folder, **flags_of(name)))


def test_the_zero_biases_that_autogptq_writes():
    folder, twin = quantized("mixtral", "gptq")

    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace("scales", "bias")] = torch.zeros_like(tensors[name][0])

    assert_like_twin(twin, served(DEVICES[0], rewritten(folder, add_biases)), "gptq", rounds_inputs=False)


@slow
def test_a_model_whose_loader_reorders_q_and_k(device_type):
    check(device_type, "llama4", "w4a16")


@slow
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-at-load"])
def test_the_text_half_of_a_multimodal_model(scheme, tmp_path):
    _, twin = quantized("gemma3", scheme)
    within_a_multimodal_model(tiny("gemma3")[1].model).save_pretrained(tmp_path)
    text = load_file(Path(quantized("gemma3", scheme)[0], "model.safetensors"))
    config = SCHEMES[scheme].config

    def replace_text(tensors):
        prefix = next(name for name in tensors if name.endswith("embed_tokens.weight")).removesuffix(
            "embed_tokens.weight"
        )
        tensors.update({name.replace("model.", prefix, 1): tensor for name, tensor in text.items()})

    folder = rewritten(tmp_path, replace_text, **({"quantization_config": config} if config else {}))
    options = {"language_model_only": True, "skip_tokenizer_init": True, "dtype": "bfloat16", **flags_for(scheme)}
    found = served(DEVICES[0], folder, {"VLLM_GAUDI_DEQUANTIZE": "1"}, **options)
    assert_rounds_like_transformers(twin, "bfloat16", found)


def with_filled_scales(folder):
    """Has the model's loader do what that of vLLM's multimodal Llama 4 does with one scale for all experts."""
    from vllm.model_executor.models.mixtral import MixtralForCausalLM

    load_weights = MixtralForCausalLM.load_weights

    def load_and_fill(model, weights):
        loaded = load_weights(model, (each for each in weights if not re.search(r"experts.*input_scale", each[0])))
        for name, parameter in model.named_parameters():
            if re.search(r"w(13|2)_input_scale", name) and parameter.numel() > 1:
                parameter.data.fill_(64 / 448)
                loaded.add(name)
        return loaded

    MixtralForCausalLM.load_weights = load_and_fill
    return answers(folder)


@needs_standin
def test_one_scale_that_a_loader_fills_in_for_all_experts():
    folder, twin = quantized("mixtral", "modelopt-static")
    found = isolated("hpu", with_filled_scales, folder, env={"VLLM_SKIP_WARMUP": "1"})
    assert_like_twin(twin, found, "modelopt-static", rounds_inputs=True)
