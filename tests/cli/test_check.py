import json

import pytest
import torch

from tests.support.devices import DEVICES, REAL_CARD, needs_standin
from tests.support.models import tiny
from tests.support.processes import Child


def run_check(*arguments):
    from vllm_gaudi.cli.main import main

    return main(["check", *arguments])


def check(device_type, *flags, env=None):
    flags = (tiny("llama")[0], "--dtype=float32", "--port=1", "--max-model-len=400", *flags)
    with Child(device_type, run_check, *flags, env=env) as child:
        return child.result(), child.log


def report_in(log):
    return json.JSONDecoder().raw_decode(log[log.index('{\n  "ok"') :])[0]


@pytest.mark.parametrize("mode", ["--enforce-eager", pytest.param("--no-enforce-eager", marks=pytest.mark.slow)])
def test_a_sound_device_passes(device_type, mode):
    code, log = check(device_type, "--json", mode)
    report = report_in(log)
    statuses = {each["name"]: each["status"] for each in report["checks"]}
    # The stand-in poses as a bridge for torch 2.11, so beside another torch that one check must fail.
    misfit = device_type == "hpu" and not REAL_CARD and not torch.__version__.startswith("2.11.")
    assert [name for name, status in statuses.items() if status == "FAIL"] == ["torch"] * misfit, report
    assert (code, report["ok"]) == (int(misfit), not misfit)
    for name in ("prefix hits", "chunked prefill", "preemption", "sampling options", "compiles after warm-up"):
        assert statuses[name] == "ok"
    assert statuses["FusedSDPA"] == ("ok" if device_type == "hpu" else "skip")


@needs_standin
def test_a_broken_kernel_is_named_with_its_switch_and_the_first_wrong_token():
    env = {"STANDIN_BREAK": "sdpa", "STANDIN_FALLBACKS": "cumsum", "VLLM_SKIP_WARMUP": "1"}
    env |= {"QUANT_CONFIG": "fp8.json", "VLLM_GAUDI_FUSED_MOE": "0"}
    code, log = check("hpu", "--enforce-eager", env=env)
    rows = {line[:24].strip(): line[24:] for line in log.splitlines()}
    assert code == 1
    assert rows["FusedSDPA"].startswith("FAIL") and rows["fused rotary"].startswith("ok")
    assert "Set VLLM_GAUDI_FUSED_SDPA=0" in log
    assert "but the reference picks" in rows["mixed batch"]
    assert rows["compiles after warm-up"].startswith("FAIL")
    assert rows["CPU fallbacks"].split() == ["warn", "cumsum"]
    assert rows["settings"].startswith("warn") and "QUANT_CONFIG" in rows["settings"]
    assert rows["mixture_of_experts"] == "skip  VLLM_GAUDI_FUSED_MOE is off"


@pytest.mark.parametrize(
    ("arguments", "env", "row", "reason"),
    [
        (["--bogus"], {}, "flags", "unrecognized arguments: --bogus"),
        (["./no/such/model"], {}, "flags", "There is no model at ./no/such/model."),
        ([], {"VLLM_SKIP_WARMUP": "maybe"}, "settings", "Bad setting. VLLM_SKIP_WARMUP='maybe': write true or false"),
        pytest.param(["--device", "hpu"], {"STANDIN_CARDS": "0"}, "flags", "habana-torch-plugin", marks=needs_standin),
    ],
)
def test_the_report_says_why_it_could_not_start(arguments, env, row, reason):
    with Child(DEVICES[0], run_check, "--json", *arguments, env=env) as child:
        assert child.result() == 1
        last = report_in(child.log)["checks"][-1]
    assert (last["name"], last["status"]) == (row, "FAIL") and last["detail"].startswith(reason)
