import json
import os
import re
import time
from dataclasses import asdict, replace

import psutil
import pytest

from tests.support.adapters import make_adapter
from tests.support.devices import DEVICES, needs_standin, open_device
from tests.support.models import tiny
from tests.support.offline import PROMPTS, assert_answers, generate, open_llm
from tests.support.pooling import tiny_pooler
from tests.support.processes import Child, isolated
from tests.support.quantized import mxfp4, quantized
from tests.support.server import until
from tests.support.speculation import NGRAMS, as_flag
from tests.support.vision import tiny_vision
from vllm_gaudi.cli.check.packed_kernels import check_packed_kernels
from vllm_gaudi.cli.check.paths import check_paths
from vllm_gaudi.cli.check.processes import in_own_process
from vllm_gaudi.cli.check.versions import check_versions
from vllm_gaudi.plugin.compat import ON_0_26


def run_check(*arguments):
    from vllm_gaudi.cli.main import main

    return main(["check", *arguments])


def run_check_of_the_model(*arguments):
    """The kernels take most of a check's time, and have tests of their own."""
    from vllm_gaudi.cli.check import command

    command._device_checks = list
    return run_check(*arguments)


def check(device_type, *flags, env=None, run=run_check):
    flags = (tiny("llama")[0], "--dtype=float32", "--port=1", "--max-model-len=400", "--block-size=64", *flags)
    with Child(device_type, run, *flags, env=env) as child:
        return child.result(), child.log


def report_in(log):
    return json.JSONDecoder().raw_decode(log[log.index('{\n  "ok"') :])[0]


def failures_in(report):
    return [each for each in report["checks"] if each["status"] == "FAIL"]


@pytest.mark.parametrize("mode", ["--enforce-eager", pytest.param("--no-enforce-eager", marks=pytest.mark.slow)])
def test_a_sound_device_passes(device_type, mode):
    code, log = check(device_type, "--json", mode, env={"VLLM_GAUDI_QUICK_WARMUP": "1", "STANDIN_BREAK": "log1p"})
    report = report_in(log)
    statuses = {each["name"]: each["status"] for each in report["checks"]}
    assert failures_in(report) == []
    assert (code, report["ok"]) == (0, True)
    assert statuses["torch"] == statuses["vllm"] == "ok"
    for name in ("prefix hits", "chunked prefill", "preemption", "sampling options", "compiles after warm-up"):
        assert statuses[name] == "ok"
    assert statuses["large scores"] == statuses["state layer"] == statuses["rotary angles"] == "ok"
    assert statuses["FusedSDPA"] == statuses["FusedSDPA in slices"] == ("ok" if device_type == "hpu" else "skip")
    assert set(statuses.values()) <= {"ok", "warn", "FAIL", "skip"}
    assert all(isinstance(each[field], str) for each in report["checks"] for field in ("name", "detail", "advice"))


@pytest.mark.parametrize("speculates", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_adapter_has_a_line_and_speculation_passes(tmp_path, speculates):
    modules = (f"good={make_adapter(tiny('llama')[1])[0]}", f"bad={tmp_path}")
    flags = ("--json", "--enforce-eager", "--enable-lora", *as_flag(NGRAMS).split() * speculates)
    _, log = check(DEVICES[0], *flags, "--lora-modules", *modules, run=run_check_of_the_model)
    statuses = {each["name"]: each["status"] for each in report_in(log)["checks"]}
    assert [each["name"] for each in failures_in(report_in(log))] == ["adapter bad"], log
    assert statuses["adapter good"] == statuses["preemption"] == statuses["sampling options"] == "ok"


@needs_standin
def test_a_broken_kernel_is_named_with_its_switch_and_the_first_wrong_token():
    env = {"STANDIN_BREAK": "sdpa l2_norm", "STANDIN_FALLBACKS": "cumsum", "VLLM_SKIP_WARMUP": "1"}
    env |= {"VLLM_DEFRAG": "1", "VLLM_GAUDI_FUSED_MOE": "0"}
    code, log = check("hpu", "--enforce-eager", env=env)
    rows = {line[:24].strip(): line[24:] for line in log.splitlines()}
    assert code == 1
    assert rows["FusedSDPA"].startswith("FAIL") and rows["fused rotary"].startswith("ok")
    assert "Set VLLM_GAUDI_FUSED_SDPA=0" in log
    assert "Set VLLM_GAUDI_FUSED_SDPA_SLICES=0" in log
    assert rows["state layer"].startswith("FAIL") and "Set VLLM_GAUDI_FUSED_L2_NORM=0" in log
    assert "but the reference picks" in rows["mixed batch"]
    assert rows["compiles after warm-up"].startswith("FAIL")
    assert rows["CPU fallbacks"].split() == ["warn", "cumsum"]
    assert rows["settings"].startswith("warn") and "VLLM_DEFRAG=1" in rows["settings"]
    assert rows["mixture_of_experts"] == "skip  VLLM_GAUDI_FUSED_MOE is off"


PACKED_KERNELS = {
    "fp8_gemm_v2": "fp8_gemm",
    "FP8 mixture_of_experts": "fp8_moe",
    "FP8 blocks": "fp8_block_gemm",
    "experts in FP8 blocks": "fp8_block_moe",
    "convert_from_uint4": "int4",
    "experts with biases": "clamped_moe",
    "MXFP4 experts": "mxfp4_moe",
}


@needs_standin
@pytest.mark.parametrize("broken", ["", *PACKED_KERNELS.values()])
def test_each_kernel_for_quantized_weights_has_a_line_of_its_own(broken, monkeypatch):
    on_gaudi_2 = broken != "clamped_moe"
    monkeypatch.setenv("STANDIN_GENERATION", "GAUDI2" if on_gaudi_2 else "GAUDI3")
    monkeypatch.setenv("STANDIN_BREAK", broken)
    results = {result.name: result for result in check_packed_kernels(open_device("hpu"))}
    assert results["FP8 cache"].status == "ok"
    assert results["gathered packed experts"].status == ("FAIL" if broken in ("fp8_gemm", "int4") else "ok")
    for name, kernel in PACKED_KERNELS.items():
        is_broken = kernel == broken or (kernel, broken) == ("fp8_block_gemm", "fp8_gemm")
        sound = "skip" if on_gaudi_2 and kernel == "clamped_moe" else "ok"
        assert results[name].status == ("FAIL" if is_broken else sound), results[name]
        assert (f"VLLM_GAUDI_FUSED_{kernel.upper()}=0" in results[name].advice) == is_broken


@needs_standin
def test_a_card_with_less_fp8_range_than_assumed_fails(card, monkeypatch):
    monkeypatch.setenv("STANDIN_GENERATION", "GAUDI2")
    failed = [result.name for result in check_packed_kernels(card) if result.status == "FAIL"]
    assert failed == [
        *(name for name, kernel in PACKED_KERNELS.items() if "fp8" in kernel),
        "experts with biases",
        "gathered packed experts",
        "FP8 cache",
    ]


@needs_standin
@pytest.mark.parametrize(
    ("scheme", "broken"),
    [
        ("awq", ""),
        pytest.param("awq", "int4", marks=pytest.mark.slow),
        pytest.param("fp8-block", "", marks=pytest.mark.slow),
        ("fp8-block", "fp8_gemm"),
    ],
)
def test_a_quantized_checkpoint_is_judged_by_its_dequantized_weights(scheme, broken):
    flags = (quantized("mixtral", scheme)[0], "--dtype=float32", "--max-model-len=400", "--enforce-eager", "--json")
    with Child("hpu", run_check_of_the_model, *flags, env={"STANDIN_BREAK": broken}) as child:
        child.result()
        statuses = {each["name"]: each["status"] for each in report_in(child.log)["checks"]}
    assert statuses["mixed batch"] == ("FAIL" if broken else "ok")


@pytest.mark.parametrize("name", ["mxfp4", "qwen3_5", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_sound_models_of_other_families_pass(name):
    folder, _ = mxfp4() if name == "mxfp4" else tiny(name)
    flags = ("--dtype=float32", "--max-model-len=200", "--block-size=16", "--enforce-eager", "--language-model-only")
    with Child(DEVICES[0], run_check_of_the_model, folder, *flags, "--json") as child:
        child.result()
        statuses = {each["name"]: each["status"] for each in report_in(child.log)["checks"]}
    assert statuses["mixed batch"] == "ok"
    assert statuses["prefix hits"] == "ok"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("bert_scores", "mixed batch"),
        ("qwen3_vl", "images,video,prompt embeddings"),
        pytest.param("gemma4_e4b", "images,audio", marks=pytest.mark.slow),
        pytest.param("qwen3_scores", "mixed batch", marks=pytest.mark.slow),
        pytest.param("roberta", "mixed batch", marks=pytest.mark.slow),
        pytest.param("smolvlm", "images", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("broken", ["", pytest.param("sdpa", marks=[pytest.mark.slow, needs_standin])])
def test_pooling_models_and_other_inputs_are_judged(name, lines, broken):
    folder, _ = tiny_vision(name) if "images" in lines else tiny_pooler(name)
    flags = (folder, "--dtype=float32", "--enforce-eager", "--max-num-seqs=4", "--json")
    flags += ("--max-model-len=128",) * (name == "roberta")  # its tokenizer does not state that, as published ones do
    flags += ("--enable-prompt-embeds",) * ("embeddings" in lines)
    device_type = DEVICES[-1 if broken else 0]
    with Child(device_type, run_check_of_the_model, *flags, env={"STANDIN_BREAK": broken}) as child:
        code = child.result()
        report = report_in(child.log)
    statuses = {each["name"]: each["status"] for each in report["checks"]}
    assert {statuses.get(line) for line in lines.split(",")} == {"FAIL" if broken else "ok"}, report
    assert bool(failures_in(report)) == bool(broken), report
    assert code == int("FAIL" in statuses.values())


def test_an_unknown_model_fails_before_the_kernels_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nothing"}))
    with Child(DEVICES[0], run_check, str(tmp_path), "--json") as child:
        assert child.result() == 1
        checks = report_in(child.log)["checks"]
    assert (checks[-1]["name"], checks[-1]["status"]) == ("settings", "FAIL")
    assert "nothing" in checks[-1]["detail"]
    assert "device" not in [each["name"] for each in checks]


def test_made_up_weights_are_refused_before_the_kernels_run():
    code, log = check(DEVICES[0], "--json", "--load-format=dummy")
    last = report_in(log)["checks"][-1]
    assert (code, last["name"], last["status"]) == (1, "flags", "FAIL")
    assert "--load-format dummy" in last["detail"]


@pytest.mark.slow
def test_an_engine_that_does_not_start_gives_its_own_cause():
    _, log = check(DEVICES[0], "--json", "--enforce-eager", "--kv-cache-memory-bytes=20000")
    assert re.search("KV cache|cache blocks", report_in(log)["checks"][-1]["detail"])


@pytest.mark.slow
def test_deepseek_v2_with_yarn_is_not_blamed_for_the_reference():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 0.707, "mscale_all_dim": 0.707}
    yarn |= {"original_max_position_embeddings": 100, "beta_fast": 32, "beta_slow": 1}
    folder, _ = tiny("deepseek_v2", rope_parameters=tuple(yarn.items()), max_position_embeddings=4000)
    with Child(DEVICES[0], run_check, folder, "--dtype=float32", "--enforce-eager", "--json") as child:
        assert child.result() == 0, report_in(child.log)


def check_with_a_fault(fault, *arguments):
    """The engine runs in this process, so that it has the fault too."""
    from vllm import LLMEngine

    from vllm_gaudi.sampling.constraints import Constraints

    admit = Constraints.admit
    if fault == "nothing is preempted":
        LLMEngine.reset_prefix_cache = lambda *args, **kwargs: True
    else:
        Constraints.admit = lambda self, row, request: admit(
            self, row, replace(request, token_ids=request.token_ids[: request.prompt_length])
        )
    return run_check_of_the_model(*arguments)


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("nothing is preempted", "no request was preempted"), ("the output is forgotten", "but the reference picks")],
)
def test_the_preemption_check_fails_for_its_own_reasons_in_16_bits(fault, detail):
    flags = (tiny("llama")[0], "--dtype=bfloat16", "--max-model-len=400", "--enforce-eager", "--json")
    with Child(DEVICES[0], check_with_a_fault, fault, *flags, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}) as child:
        child.result()
        (failed,) = failures_in(report_in(child.log))
    assert failed["name"] == "preemption"
    assert detail in failed["detail"]


def old_software(folder):
    llm = open_llm(folder)
    return {result.name: result.status for result in check_versions()}, generate(llm, PROMPTS[-2:], logprobs=0)


@needs_standin
def test_software_that_copies_the_cache_gets_a_warning_and_still_serves():
    folder, judge = tiny("llama")
    with Child("hpu", old_software, folder, env={"STANDIN_SOFTWARE": "1.19.0.561", "VLLM_SKIP_WARMUP": "1"}) as child:
        statuses, answers = child.result()
        assert "habana-torch-plugin 1.19.0.561 may copy a layer's whole KV cache" in child.log
    assert statuses["cache writes"] == "warn"
    assert_answers(judge, answers)


@needs_standin
@pytest.mark.parametrize(
    ("software", "torch_version", "status"),
    [
        ("1.24.1.482", "2.11.0a0+git1", "ok"),
        ("1.24.2.481", "2.13.0+hpu", "ok"),
        ("1.24.3.1", "2.14.1", "ok"),
        ("1.24.3.1", "2.13.0", "FAIL"),
        ("1.25.0.1", "2.14.1", "warn"),
    ],
)
def test_each_software_is_held_to_its_torch(card, monkeypatch, software, torch_version, status):
    monkeypatch.setenv("STANDIN_SOFTWARE", software)
    monkeypatch.setattr("torch.__version__", torch_version)
    statuses = {result.name: result.status for result in check_versions()}
    assert statuses["torch"] == status
    is_tested_pair = torch_version.startswith("2.11") == ON_0_26
    assert statuses["vllm"] == ("ok" if is_tested_pair else "warn")


@needs_standin
@pytest.mark.parametrize("software", ["1.24.1.482", "1.24.2.481", "1.24.3"])
def test_each_current_software_gets_every_fused_kernel(monkeypatch, software):
    monkeypatch.setenv("STANDIN_SOFTWARE", software)
    kernels = asdict(open_device("hpu").kernels)
    assert kernels.pop("experts_per_call") is None
    lacking = ["int4_moe"] if ON_0_26 else []  # the stand-in's ops are those of the software that it was imported as
    assert [name for name, is_on in kernels.items() if not is_on] == lacking


@pytest.mark.parametrize(
    ("arguments", "env", "row", "reason"),
    [
        (["--bogus"], {}, "settings", "--bogus: vllm serve has no such flag"),
        (["./no/such/model"], {}, "flags", "There is no model at ./no/such/model."),
        ([], {"VLLM_SKIP_WARMUP": "maybe"}, "settings", "Bad setting. VLLM_SKIP_WARMUP='maybe': write true or false"),
        pytest.param(
            ["--device", "hpu"], {"STANDIN_CARDS": "0"}, "settings", "habana-torch-plugin", marks=needs_standin
        ),
    ],
)
def test_the_report_says_why_it_could_not_start(arguments, env, row, reason):
    with Child(DEVICES[0], run_check, "--json", *arguments, env=env) as child:
        assert child.result() == 1
        last = report_in(child.log)["checks"][-1]
    assert (last["name"], last["status"], last["detail"][: len(reason)]) == (row, "FAIL", reason)


def precision_with_tables_built_on_the_card():
    from vllm_gaudi.cli.check.precision import check_precision
    from vllm_gaudi.plugin.patches.models.host_rotary import base_tables

    base_tables.on_0_26 = not ON_0_26  # so it is left out
    return {result.name: result.status for result in check_precision(open_device("hpu"))}


@needs_standin
def test_rotary_tables_that_the_card_has_built_fail():
    statuses = isolated("hpu", precision_with_tables_built_on_the_card)
    assert statuses == {"large scores": "ok", "state layer": "ok", "rotary angles": "FAIL"}


@needs_standin
@pytest.mark.parametrize(
    ("broken", "failed"),
    [
        ("", []),
        pytest.param("fp8_gemm", ["decode in FP8"], marks=pytest.mark.slow),
        pytest.param("sdpa moe", ["expanded latent", "gathered experts", "tuned experts"], marks=pytest.mark.slow),
    ],
)
def test_each_quick_path_has_a_line_of_its_own(card, broken, failed, monkeypatch):
    monkeypatch.setenv("STANDIN_BREAK", broken)
    results = list(check_paths(card))
    assert [result.name for result in results if result.status != "ok"] == failed, results
    assert all("Set VLLM_GAUDI_" in result.advice for result in results if result.name in failed)


@pytest.mark.slow
@needs_standin
@pytest.mark.parametrize(
    ("name", "function", "wrong"),
    [
        ("decode in place", "cli.check.paths.trade_pages", lambda *arguments: None),
        ("shared prefix", "ops.shared_attention.lowest_score", lambda dtype: 0),
        ("gathered adapters", "cli.check.paths.gathered_term", lambda x, slots, a, b, *others: x @ a.T @ b[0]),
        ("filter without a sort", "ops.sortless._within", lambda logits, odds, edge, wanted: logits > edge),
        ("state in place", "cache.state.spec._advance_in_place", lambda terms, rows, positions, state: state[:2, :, 0]),
    ],
)
def test_a_wrong_quick_path_fails_its_line(card, name, function, wrong, monkeypatch):
    monkeypatch.setattr(f"vllm_gaudi.{function}", wrong)
    assert [result.name for result in check_paths(card) if result.status != "ok"] == [name]


def test_a_load_that_cannot_be_timed_is_refused_before_the_model_is_loaded():
    code, log = check("cpu", "--json", "--speed", "--input=400")
    assert code == 1
    assert "exceed the 400 tokens" in report_in(log)["checks"][-1]["detail"]
    assert "Running the kernels" not in log


def say_who_waits():
    print(f"waiting in {os.getpid()}.", flush=True)
    time.sleep(600)


def test_a_killed_check_leaves_no_process_to_hold_the_card():
    with Child("cpu", in_own_process, say_who_waits) as child:
        until(lambda: "waiting in" in child.log, 120)
        waiting = psutil.Process(int(re.search(r"waiting in (\d+)", child.log)[1]))
        child.process.kill()
        until(lambda: not waiting.is_running() or waiting.status() == psutil.STATUS_ZOMBIE, 60)


@pytest.mark.parametrize("mode", ["--enforce-eager", pytest.param("--no-enforce-eager", marks=pytest.mark.slow)])
def test_speed_is_timed_beside_its_estimate_and_on_each_other_path(device_type, mode):
    load = ("--speed", "--input=130", "--output=20", "--concurrency=2", "--kv-cache-dtype=fp8", "--dtype=bfloat16")
    off = ("IN_PLACE_DECODE", "SHARED_PREFIX", "SORTLESS_FILTER")  # which so small a load does not take
    env = {f"VLLM_GAUDI_{name}": "0" for name in off}
    code, log = check(device_type, "--json", mode, *load, env=env, run=run_check_of_the_model)
    assert code == 0, log[-3000:]
    decode_steps = [each["detail"] for each in report_in(log)["checks"] if each["name"] == "decode step"]
    estimate = r" \(estimate [\d.]+\)" if device_type == "hpu" else ""
    assert re.fullmatch(rf"[\d.]+ ms{estimate}, for 2 decoding at 140 tokens", decode_steps[0])
    others = [detail.partition("), with ")[2] for detail in decode_steps[1:]]
    assert others == (["VLLM_GAUDI_FP8_ATTENTION=0"] if device_type == "hpu" else [])
