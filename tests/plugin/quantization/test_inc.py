"""QUANT_CONFIG and `--quantization inc` through the engine."""

import json

import pytest
import torch

from tests.config.test_inc import write_measurements
from tests.plugin.quantization.test_cache_scales import assert_rounded_alike
from tests.support.devices import DEVICES, needs_standin
from tests.support.models import tiny
from tests.support.offline import EAGER, answer_in_batches, generate, open_llm, worker_of
from tests.support.processes import Child, isolated
from tests.support.quantized import quantized


def variables(tmp_path, **entries):
    (path := tmp_path / "inc.json").write_text(json.dumps({"mode": "QUANTIZE", **entries}))
    return {**EAGER["env"], "QUANT_CONFIG": str(path)}


def rounded_layers_and_answers(folder, **options):
    llm = open_llm(folder, enforce_eager=True, **options)
    methods = {name: type(getattr(each, "quant_method", None)) for name, each in worker_of(llm).model.named_modules()}
    rounded = {name.split(".", 2)[2] for name, method in methods.items() if method.__name__.startswith("Quantized")}
    return rounded, generate(llm, logprobs=0)


@needs_standin
@pytest.mark.parametrize(
    ("name", "lists", "expected"),
    [
        ("llama", {"allowlist": {"names": ["mlp"]}, "blocklist": {"names": [r"1\.mlp", "gate"]}}, {"0.mlp.down_proj"}),
        pytest.param(
            "qwen3_moe",
            {"allowlist": {"types": ["QKVParallelLinear"]}},
            {"0.self_attn.qkv_proj", "1.self_attn.qkv_proj"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_variable_alone_rounds_the_layers_that_its_file_selects(tmp_path, name, lists, expected):
    rounded, _ = isolated("hpu", rounded_layers_and_answers, tiny(name)[0], env=variables(tmp_path, **lists))
    assert rounded == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "FP8"])
def test_it_gives_what_fp8_at_load_or_the_checkpoint_gives(tmp_path, name):
    folder = (quantized("llama", "fp8-static") if name == "FP8" else tiny(name))[0]
    env = variables(tmp_path, blocklist={"names": ["lm_head", r"\.gate\b"]})
    found = isolated(DEVICES[-1], rounded_layers_and_answers, folder, quantization="inc", env=env)
    assert found == isolated(DEVICES[-1], rounded_layers_and_answers, folder, quantization="fp8", env=EAGER["env"])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_cache_takes_the_measured_scales(tmp_path, ranks):
    """They are so tight that many entries saturate, which shows a wrong one."""
    folder, judge = tiny("llama")
    scales = torch.tensor([[2.0**-9, 2.0**-8], [2.0**-8, 2.0**-10]])
    write_measurements(tmp_path / "out", "_0_1", (100 * scales).tolist())
    env = variables(tmp_path, blocklist={"names": ["proj"]}, dump_stats_path=str(tmp_path / "out"))
    options = {"quantization": "inc", "kv_cache_dtype": "fp8_inc", "tensor_parallel_size": ranks, "enforce_eager": True}
    with Child(
        DEVICES[-1], answer_in_batches, folder, **options, env={**env, "VLLM_GAUDI_FP8_ATTENTION": "0"}
    ) as child:
        assert_rounded_alike(judge, scales[..., None], child.result().answers)
        assert "the measured ones in 2 layers" in child.log


@pytest.mark.slow
def test_a_latent_cache_takes_them_too(tmp_path):
    def logprobs(largest):
        layers = tiny("deepseek_v2")[1].model.config.num_hidden_layers
        write_measurements(tmp_path / "out", "_0_1", [(largest,)] * layers, ["mla_attn.mla_attn.impl.latent_cache_k"])
        env = variables(tmp_path, dump_stats_path=str(tmp_path / "out"))
        folder = tiny("deepseek_v2")[0]
        _, answers = isolated(DEVICES[0], rounded_layers_and_answers, folder, kv_cache_dtype="fp8_inc", env=env)
        return answers[-2][2][0]

    roomy = logprobs(8)
    assert abs(logprobs(0.01) - roomy) > 10 * abs(logprobs(16) - roomy)
