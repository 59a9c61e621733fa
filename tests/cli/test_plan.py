import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.devices import needs_standin
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.pooling import tiny_pooler
from tests.support.processes import Child, environment, isolated
from tests.support.quantized import mxfp4, quantized
from tests.support.speculation import NGRAMS, as_flag
from tests.support.vision import tiny_vision
from vllm_gaudi.cli.plan.speed.rates import CALIBRATION, PUBLISHED_OVER_ESTIMATED, RATES

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
PUBLISHED_PARAMETERS = 70_553_706_496
SMALL_CARD_GIB = 1 / 64  # so that the largest step takes a good part of it
STRAY_BYTES = 96  # two small tensors that a real start of Llama holds beside the model on vLLM 0.36
LIMITS = "--max-model-len 256 --max-num-seqs 16 --max-num-batched-tokens 128 --block-size 16 --dtype bfloat16"


def run_plan(*arguments):
    from vllm_gaudi.cli.main import main

    return main(["plan", *arguments])


def real_start(*flags):
    from tests.support.real_start import figures_of  # only in the child, which has the device

    return figures_of(*flags)


def plan(*flags, env=None):
    """The exit code and the output."""
    with Child("cpu", run_plan, *map(str, flags), env=env) as child:
        return child.result(), child.log


def planned(*flags, env=None):
    code, log = plan(*flags, "--json", env=env)
    report = json.JSONDecoder().raw_decode(log[log.index('{\n  "card"') :])[0]
    assert code == (3 if report["fits"] is None else int(not report["fits"]))
    if report["fits"]:
        uses = ("weights", "state", "snapshot", "runner", "step", "kv_cache", "unused")
        assert sum(report[f"{use}_bytes"] for use in uses) == report["allowed_bytes"]
        assert report["runner_bytes"] >= 0
    assert set(report) >= {"served", "fits", "reason", "weights_bytes", "kv_cache_tokens", "shapes", "alternatives"}
    return report


@pytest.fixture
def llama_70b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def slow(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.slow, *marks], id=values[0])


MODELS = {
    "fp8": lambda: quantized("llama", "fp8-static"),
    "fp8 experts": lambda: quantized("mixtral", "fp8-block"),
    "awq": lambda: quantized("llama", "awq"),
    "mxfp4": mxfp4,
    "images": lambda: tiny_vision("gemma3"),
    "audio": lambda: tiny_vision("gemma4_e4b"),
    "video": lambda: tiny_vision("qwen3_vl"),
    "in transformers' code": lambda: tiny_vision("llava"),
    "tiles": lambda: tiny_vision("smolvlm"),
    "padded patches": lambda: tiny_vision("gemma4"),
    "encoder": lambda: tiny_pooler("bert"),
}


@needs_standin
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ""),
        slow("llama", "--tensor-parallel-size 2"),
        slow("llama", "--pipeline-parallel-size 2"),
        slow("llama", "--quantization fp8 --kv-cache-dtype fp8 --enable-lora"),
        slow("llama", as_flag(NGRAMS)),
        slow("mixtral", ""),
        slow("qwen3_moe", "--tensor-parallel-size 2 --enable-expert-parallel"),
        slow("deepseek_v3", ""),
        slow("gemma3", ""),
        slow("qwen3_next", ""),
        slow("granite4", ""),
        *(slow(name, "") for name in ("fp8", "fp8 experts", "awq", "mxfp4", "images", "tiles", "audio")),
        slow("video", "--enable-prompt-embeds"),
        slow("in transformers' code", "--model-impl transformers"),
        slow("encoder", "--max-model-len 128"),
    ],
)
def test_a_plan_says_what_a_real_start_finds(name, flags, tmp_path):
    folder = (MODELS[name]() if name in MODELS else tiny(name))[0]
    assert_like_a_real_start(folder, flags, tmp_path, SMALL_CARD_GIB * (8 if name == "mxfp4" else 1))


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_a_plan_counts_a_drafters_head(method, tmp_path):
    drafter = head(method)
    assert_like_a_real_start(drafter.folder, as_flag(drafter.asked), tmp_path, SMALL_CARD_GIB)


@pytest.mark.slow
def test_a_drafters_weights_are_not_needed_whatever_its_loader(tmp_path):
    drafter = head("eagle")
    shutil.copy(Path(drafter.own_folder, "config.json"), tmp_path)
    asked = {**drafter.asked, "model": str(tmp_path), "draft_load_config": {"load_format": "safetensors"}}
    assert planned(drafter.folder, "--card", "gaudi3", *f"{LIMITS} {as_flag(asked)}".split())["fits"]


def assert_like_a_real_start(folder, flags, tmp_path, card_gib):
    flags = f"{LIMITS} {flags}".split()
    real = isolated("hpu", real_start, folder, *flags, env={"STANDIN_MEMORY_GIB": str(card_gib)})

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    report = planned(tmp_path, "--card", "gaudi3", "--card-memory-gib", card_gib, *flags)
    assert report["fits"]
    assert report["shapes"] == real["shapes"]
    assert report["weights_bytes"] == pytest.approx(real["weights_bytes"], abs=STRAY_BYTES)
    may_be_short = 0.1 if "--speculative-config" in flags else 0.05  # compiling spares the n-gram search its copies
    assert (1 - may_be_short) * real["kv_cache_tokens"] <= report["kv_cache_tokens"] <= 1.05 * real["kv_cache_tokens"]


@pytest.mark.parametrize("name", ["tiles", "padded patches"])
def test_a_tower_whose_shapes_depend_on_its_inputs_values(name):
    report = planned(MODELS[name]()[0], "--card", "gaudi3", *LIMITS.split())
    assert report["fits"], report["reason"]


@needs_standin
@pytest.mark.slow
def test_a_tower_that_is_left_out_takes_no_memory_and_needs_no_processor(tmp_path):
    folder = MODELS["images"]()[0]
    assert_like_a_real_start(folder, "--language-model-only", tmp_path / "model", SMALL_CARD_GIB)
    whole = planned(folder, "--card", "gaudi3", *LIMITS.split())
    shutil.copy(Path(folder, "config.json"), tmp_path)
    text = planned(tmp_path, "--card", "gaudi3", "--language-model-only", *LIMITS.split())
    assert text["tower_bytes"] == 0
    assert whole["weights_bytes"] - text["weights_bytes"] == pytest.approx(whole["tower_bytes"], rel=0.01)

    unplanned = planned(tmp_path, "--card", "gaudi3", *LIMITS.split())
    assert (unplanned["served"], "preprocessor_config.json" in unplanned["reason"]) == (None, True)


def test_too_little_room_is_told_intels_share_a_shorter_context_and_fewer_sequences(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA_70B, **LLAMA_8B_LAYERS, "num_hidden_layers": 2}))
    flags = "--card gaudi3 --card-memory-gib 16 --max-num-seqs 256 --max-num-batched-tokens 512"
    report = planned(tmp_path, *flags.split(), "--gpu-memory-utilization", 0.35)
    advice = dict(each["flags"].split()[:2] for each in report["alternatives"])
    assert advice.keys() >= {"--gpu-memory-utilization", "--max-model-len", "--max-num-seqs"}, report
    assert f"pass --gpu-memory-utilization {advice['--gpu-memory-utilization']}" in report["reason"]


def test_a_connectors_memory_on_the_host_is_counted():
    transfer = "--kv-transfer-config.kv_connector=NixlConnector --kv-transfer-config.kv_role=kv_producer"
    report = planned(tiny("llama")[0], "--card", "gaudi3", *f"{LIMITS} {transfer}".split())
    assert report["host_bytes"] == pytest.approx(report["kv_cache_bytes"], rel=0.001)


def plan_a_model_that_needs_values(*arguments):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    Qwen3ForCausalLM.compute_logits = lambda model, states: states[states.sum(1) > 0]
    return run_plan(*arguments)


def test_the_plans_own_failure_is_no_verdict():
    with Child("cpu", plan_a_model_that_needs_values, tiny("qwen3")[0], "--card", "gaudi3", *LIMITS.split()) as child:
        assert child.result() == 3
        assert "No plan can be made" in child.log
        assert "would not start" not in child.log


def test_llama_70b_on_four_cards_where_no_bridge_is_installed(llama_70b, tmp_path):
    command = [Path(sys.executable).with_name("vllm-gaudi"), "plan", llama_70b, "--card", "gaudi3", "--json"]
    env = {**os.environ, **environment("cpu", tmp_path)}
    report = json.loads(subprocess.check_output([*command, "-tp", "4", "--device", "hpu"], env=env))
    assert report["fits"]
    assert report["weights_bytes"] == pytest.approx(2 * PUBLISHED_PARAMETERS / 4, rel=0.002)
    token_bytes = 80 * 2 * 2 * 128 * 2  # layers, keys and values, a card's heads, their size, and bfloat16
    assert report["kv_cache_tokens"] * token_bytes == pytest.approx(report["kv_cache_bytes"], rel=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "published_bytes"),
    [
        ("GLM-5-FP8", "-tp 8 --max-model-len 65536 --max-num-seqs 64", 744e9),
        ("DeepSeek-V3.2", "-tp 8 --kv-cache-dtype fp8", 671e9),
        ("Nemotron-3-Nano", "", 2 * 31.6e9),
    ],
)
def test_large_models_with_an_indexer_or_with_state(name, flags, published_bytes, tmp_path):
    from benchmarks.real_models import MODELS

    (tmp_path / "config.json").write_text(json.dumps(MODELS[name]))
    report = planned(tmp_path, "--card", "gaudi3", *flags.split())
    assert report["fits"], report["reason"]
    assert 0.99 < report["weights_bytes"] * report["cards"] / published_bytes < 1.06  # some are whole on each card


@pytest.mark.slow
def test_replicas_that_share_their_experts_are_suggested_for_a_latent_cache(tmp_path):
    from benchmarks.real_models import MODELS

    (tmp_path / "config.json").write_text(json.dumps(MODELS["DeepSeek-R1"]))
    report = planned(tmp_path, "--card", "gaudi3", "-tp", "8", "--max-model-len", "32768")
    (suggested,) = report["alternatives"]
    assert "--data-parallel-size 8 --enable-expert-parallel" in suggested["flags"]
    assert suggested["cards"] == 8
    assert suggested["kv_cache_tokens"] > 2_500_000 > 4 * report["kv_cache_tokens"]


def sparse_reads():
    from benchmarks import sparse

    return sparse.decode(2048, 32768)


@pytest.mark.slow
def test_sparse_decodes_read_the_chosen_latents_alone():
    figures = isolated("cpu", sparse_reads)
    assert (figures["latents_at_2048"], figures["latents_at_32768"]) == (2048, 2048)
    assert figures["index_keys_at_32768"] == 32768


def test_snapshots_take_their_share_of_what_the_cache_can_spare():
    def planned_with(flags):
        report = planned(tiny("granite4")[0], "--card", "gaudi3", *f"{LIMITS} {flags}".split())
        assert report["fits"], report["reason"]
        return report

    roomy = planned_with("--kv-cache-memory-bytes 4000000")
    one = roomy["state_bytes"] / 17  # a row is spare
    assert roomy["snapshot_bytes"] == (roomy["snapshots"] + 1) * one
    assert roomy["snapshots"] - 1 == 1e6 // one
    assert roomy["kv_cache_bytes"] == pytest.approx(3e6, abs=one)
    assert planned_with("--kv-cache-memory-bytes 74000")["snapshots"] == 1  # one request needs 70,000 of those


def test_what_does_not_fit_is_told_the_fewest_cards_and_fp8(llama_70b):
    code, log = plan(llama_70b, "--card", "gaudi2", "--max-model-len", 8192)
    assert code == 1
    assert "does not fit on 1 x gaudi2 with 96 GiB" in log
    assert "It fits with --tensor-parallel-size 2: 2 x gaudi2" in log
    assert "It fits with --quantization fp8: 1 x gaudi2" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "reason", "advice"),
    [
        (
            "--card-memory-gib 96 -tp 2",
            "estimated maximum model length",
            ["--tensor-parallel-size 1 --pipeline-parallel-size 3", "--kv-cache-dtype fp8"],
        ),
        (
            "--card-memory-gib 16 --max-model-len 4096",
            "The weights need",
            ["--tensor-parallel-size 8 --pipeline-parallel-size 2"],
        ),
        ("--card-memory-gib 1", "The weights need", []),
        ("-tp 8 --kv-cache-memory-bytes 120G", "the largest step need", []),
    ],
)
def test_other_ways_not_to_fit(llama_70b, flags, reason, advice):
    report = planned(llama_70b, "--card", "gaudi3", *flags.split())
    assert report["served"] and not report["fits"]
    assert reason in report["reason"]
    assert [each["flags"] for each in report["alternatives"]] == advice


@pytest.mark.slow
def test_a_width_that_the_model_refuses_does_not_end_the_search(tmp_path):
    """Seven divides its heads, but not its key heads."""
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA_70B, **shape, "num_hidden_layers": 28}))
    report = planned(tmp_path, "--card", "gaudi2", "--card-memory-gib", 2.2, *LIMITS.split())
    assert report["alternatives"][0]["flags"] == "--tensor-parallel-size 4 --pipeline-parallel-size 2"


@pytest.mark.slow
def test_experts_that_cannot_be_split_are_kept_whole(tmp_path):
    """Half of an expert would end inside a block of its scales."""
    experts = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 64}
    shape = {"num_hidden_layers": 4, "intermediate_size": 1408, "vocab_size": 1024}
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA_70B, **experts, **shape, "quantization_config": blocks}))
    report = planned(tmp_path, "--card", "gaudi3", "--card-memory-gib", 8, *LIMITS.split())
    assert report["alternatives"][0]["flags"] == "--tensor-parallel-size 2 --enable-expert-parallel"


@pytest.mark.slow
def test_replicas_are_counted():
    code, log = plan(tiny("llama")[0], "--card", "gaudi3", "--data-parallel-size", 3, *LIMITS.split())
    assert code == 0
    assert "The 3 take 3 times the cards" in log


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--enable-cumem-allocator", "allocator"),
        pytest.param("-tp 3", "divisible", marks=pytest.mark.slow),
        pytest.param("--enable-auto-tool-choice", "requires --tool-call-parser", marks=pytest.mark.slow),
        pytest.param("--no-such-flag", "--no-such-flag", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_is_that_of_the_server(llama_70b, flags, reason):
    report = planned(llama_70b, "--card", "gaudi2", *flags.split())
    assert not report["served"]
    assert reason in report["reason"]


LLAMA_8B_LAYERS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 8}
LOAD = "--input 1920 --output 256 --concurrency 128"


@pytest.fixture
def eight_layers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA_70B, **LLAMA_8B_LAYERS}))
    return tmp_path


def test_a_decode_step_is_estimated_near_the_time_to_read_its_weights_and_its_cache(eight_layers):
    report = planned(eight_layers, "--card", "gaudi3", "--max-model-len", 4096, *LOAD.split())
    decode, mixed = report["steps"]
    weights = 2 * (8 * (4096 * (2 * 4096 + 2 * 1024) + 3 * 4096 * 14336) + 128256 * 4096)
    cache = 128 * 2048 * 8 * 2 * 1024 * 2
    reading = (weights + cache) / RATES["gaudi3"].memory
    assert decode["least_milliseconds"] == pytest.approx(1e3 * reading, rel=0.02)
    assert 1 < decode["milliseconds"] / decode["least_milliseconds"] < 1.4 * CALIBRATION.slowdown
    assert (decode["bound_by"], decode["launches"]) == ("memory bandwidth", 3 + 3 * 8)
    assert decode["milliseconds"] < report["time_per_token_ms"] < mixed["milliseconds"]
    answering = (report["time_to_first_token_ms"] + 255 * report["time_per_token_ms"]) / 1e3
    assert report["tokens_per_second"] == pytest.approx(128 * 256 / answering, rel=0.01)
    assert report["warmup_minutes"] > 0
    assert report["published_over_estimated"] == list(PUBLISHED_OVER_ESTIMATED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        ("-tp 8 --concurrency 1", 0, "is bound by the host"),
        ("-pp 2 --input 4000 --output 1", 0, "An estimate for 32 at once, with 4,000 tokens in and 1 out."),
        ("--input 4000 --output 97", 2, "exceed the 4,096 tokens"),
        ("--input 100 --long-prefill-token-threshold 64", 2, "do not follow --long-prefill-token-threshold"),
        ("--concurrency 9 --max-num-seqs 8", 0, "Running at once      8;"),
        ("--input 5 --card-memory-gib 1", 1, "It must fit first."),
        ("--input 5 --enforce-eager", 2, "leave --enforce-eager out"),
        (f"--input 5 {as_flag(NGRAMS)}", 2, "depends on the drafts"),
    ],
)
def test_an_estimate_as_text_or_why_there_is_none(eight_layers, flags, code, text):
    found, log = plan(eight_layers, "--card", "gaudi2", "--max-model-len", 4096, *flags.split())
    assert (found, text in log) == (code, True), log[-2000:]
    assert ("times their estimates" in log) == (code == 0)


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "1,000", "1k", "9" * 5000], ids=lambda value: value[:6])
def test_a_load_is_of_whole_numbers(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_plan("model", "--card", "gaudi3", f"--input={value}")
    assert "is not a whole number" in capsys.readouterr().err
